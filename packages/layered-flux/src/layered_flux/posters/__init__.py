"""The built-in splitter, which takes a poster apart at its own resolution.

`splitter.py` runs four steps:

1. Find the layers' boxes, unless they are given: `detection`, with `candidates`, `regions` and `paragraphs`.
2. Matte and remove the layers from the top down: `peeling`, with `matting`, `tidying`, `primitives`, `bands`,
   `backing_discs`, `shadows` and `translucency`.
3. Inpaint the background: `filling`.
4. Solve each layer's exact alpha and colours from the bottom up: `rebuilding`, with `shading`, `opaque_layers` and
   `unmixing`.

These words mean the same in every file:

- A picture is uint8 RGB [H, W, 3], and a mask is bool [H, W]. Thresholds on colours are in levels of 255.
- A layer's coverage is its matte, uint8 [H, W]: the share of each pixel inside its outline, occluded parts included.
  Its opacity and its drop shadow are kept apart. A pixel is solid if it is more than half covered, which is above 127.
- `hidden` masks what upper layers occlude, and `visible` is the rest.
- `compressed` says that the picture has JPEG artefacts, which widens most tolerances.
- A region is a box on the page that some smaller arrays cover.
- Plain means filled with one flat colour or gradient.

The thresholds are tuned. Raise `splitter.METHOD` with any change that alters the results.
"""
