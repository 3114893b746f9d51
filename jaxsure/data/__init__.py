"""Arrays as frames, tiles and held-out pixels; the colour basis and the frequency bands."""
