"""One module per image format, imported on first use.

Each module defines:

- `read_file(path)`, which returns the file's images. It builds the `Layout` that the file's header
  claims before it decodes any pixel, so that an oversized claim is rejected at no cost. Metadata
  that other formats can use goes in the fields of `Image`, and the rest in the module's `Header`.
- `rewrite_file(path, images)`, if it has a `Header`, which writes images that carry one.
- `create_file(path, images)`, unless the format is read-only, which writes images from another
  source and returns the set of `conversion.Metadata` that it stored.
"""
