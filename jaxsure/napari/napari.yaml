name: jaxsure
display_name: jaxsure
categories: [Image Processing]
contributions:
  commands:
    - id: jaxsure.denoise
      title: Denoise
      python_name: jaxsure.napari.widget:DenoiseWidget
    - id: jaxsure.deconvolve
      title: Deconvolve
      python_name: jaxsure.napari.widget:DeconvolveWidget
  widgets:
    - command: jaxsure.denoise
      display_name: Denoise
    - command: jaxsure.deconvolve
      display_name: Deconvolve
