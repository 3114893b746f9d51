// The interactive viewer of each <section> of the report. `viewer.py` writes its data.
const MISSING_CODE = 65535;
// The difference is displayed between minus and plus this multiple of its RMS.
const DIFFERENCE_RANGE = 4;
const MISSING_COLOUR = [40, 60, 110];

/** Decodes an `EncodedArray` into its shape and its channel-last values. */
async function decodeArray({ shape, offsets, steps, data }) {
  const compressed = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
  const stream = new Blob([compressed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const values = new Float64Array(bytes.length / 2);
  for (let index = 0; index < values.length; index++) {
    const code = bytes[index] + 256 * bytes[values.length + index];
    const channel = index % offsets.length;
    values[index] = code === MISSING_CODE ? NaN : offsets[channel] + code * steps[channel];
  }
  return { shape, values };
}

/** Replaces each encoded array among the object's properties with its decoded form. */
async function decodeProperties(object) {
  for (const [name, value] of Object.entries(object)) {
    if (value?.data !== undefined) object[name] = await decodeArray(value);
  }
}

const formatNumber = (value, digits = 3) => String(Number(value.toPrecision(digits)));

/** Returns a function from fractional coordinates and a channel to the nearest overlay value. */
function createSampler({ shape: [rows, columns, channelCount], values }) {
  return (y, x, channel) =>
    values[(Math.floor(y * rows) * columns + Math.floor(x * columns)) * channelCount + channel];
}

/** Returns the mean over a rectangle of cells, weighted by their areas, in each frame. */
function computeTrace({ shape, values }, traces, bounds, channels) {
  const [frameCount, rowCount, columnCount, channelCount] = shape;
  const getExtent = (index, size) => Math.min(traces.cellSize, size - index * traces.cellSize);
  return Array.from({ length: frameCount }, (_, frame) => {
    let total = 0;
    let weight = 0;
    for (let row = bounds.top; row < bounds.bottom; row++) {
      for (let column = bounds.left; column < bounds.right; column++) {
        const area = getExtent(row, traces.frameShape[0]) * getExtent(column, traces.frameShape[1]);
        const offset = ((frame * rowCount + row) * columnCount + column) * channelCount;
        for (const channel of channels) {
          if (Number.isNaN(values[offset + channel])) continue;
          total += area * values[offset + channel];
          weight += area;
        }
      }
    }
    return total / weight;
  });
}

class Viewer {
  constructor(section, data) {
    Object.assign(this, { section, data });
    this.canvas = section.querySelector("canvas");
    this.viewport = section.querySelector(".viewport");
    this.resetView();
    this.resetContrast();
    section.addEventListener("input", ({ target }) => {
      if (target.name === "plane") this.resetView();
      if (target.name === "channel") this.resetContrast();
      this.render();
    });
    this.getControl("reset").addEventListener("click", () => {
      this.resetContrast();
      this.render();
    });
    this.canvas.addEventListener("click", (event) => this.selectRegion(event));
    this.render();
  }

  getControl(name) {
    return this.section.querySelector(`[name=${name}]`);
  }

  getNumber(name) {
    return Number(this.getControl(name)?.value ?? 0);
  }

  /** The views of the selected plane. */
  get views() {
    const plane = this.getControl("plane")?.value ?? "XY";
    return this.data.views.filter((view) => view.plane === plane);
  }

  get view() {
    return this.views[this.getNumber("view")];
  }

  /** The selected entry of the channel menu: one channel, or three as RGB. */
  get display() {
    return this.data.displays[this.getNumber("channel")];
  }

  resetView() {
    const slider = this.getControl("view");
    slider.max = this.views.length - 1;
    slider.value = Math.max(this.views.findIndex((view) => view.isInitial), 0);
    slider.parentElement.hidden = this.views.length === 1;
  }

  resetContrast() {
    [this.getControl("black").value, this.getControl("white").value] = this.display.limits;
    this.getControl("gamma").value = 1;
  }

  selectRegion({ offsetX, offsetY }) {
    const { plane, origin, stride, after } = this.view;
    if (!this.data.traces || plane !== "XY") return;
    const scale = (stride * after.shape[1]) / this.canvas.clientWidth;
    this.getControl("row").value = origin[0] + Math.floor(offsetY * scale);
    this.getControl("column").value = origin[1] + Math.floor(offsetX * scale);
    this.render();
  }

  render() {
    const { viewport, view } = this;
    const layer = this.getControl("layer").value;
    // Zooming preserves the point at the centre of the viewport.
    const centreX = (viewport.scrollLeft + viewport.clientWidth / 2) / viewport.scrollWidth;
    const centreY = (viewport.scrollTop + viewport.clientHeight / 2) / viewport.scrollHeight;
    const [height, width] = view.after.shape;
    viewport.style.setProperty("--ratio", width / (height * view.aspectRatio));
    viewport.style.setProperty("--zoom", this.getNumber("zoom"));
    viewport.style.setProperty("--split", `${this.getNumber("split")}%`);
    viewport.scrollTo(
      centreX * viewport.scrollWidth - viewport.clientWidth / 2,
      centreY * viewport.scrollHeight - viewport.clientHeight / 2,
    );
    this.section.querySelector(".divider").hidden = layer !== "comparison";
    const { getColour, legend } = this.createShader(layer);
    this.drawImage(getColour);
    this.section.querySelector(".caption").textContent = [view.caption, legend].filter(Boolean).join(". ");
    this.section.querySelector(".channel-note").textContent = this.display.note;
    if (this.data.traces) this.drawTrace();
  }

  /** Returns `getColour(offset, y, x)`, which gives RGB from 0 to 255, and the layer's legend. */
  createShader(layer) {
    const { before, after, ...overlays } = this.view;
    const { channels } = this.display;
    const [black, white, gamma] = ["black", "white", "gamma"].map((name) => this.getNumber(name));
    const components = channels.length === 3 ? channels : Array(3).fill(channels[0]);
    const getIntensity = (image, offset) =>
      components.map((channel) => {
        const scaled = (image.values[offset + channel] - black) / (white - black || 1);
        return 255 * Math.min(Math.max(scaled, 0), 1) ** gamma;
      });
    if (layer === "comparison") {
      const split = this.getNumber("split") / 100;
      return { getColour: (offset, y, x) => getIntensity(x < split ? before : after, offset) };
    }
    if (layer === "difference") {
      const limit = DIFFERENCE_RANGE * this.display.differenceRms || 1;
      const getLevel = (index) => 127.5 * (1 + (before.values[index] - after.values[index]) / limit);
      return {
        getColour: (offset) => components.map((channel) => getLevel(offset + channel)),
        legend: `Black to white is ±${formatNumber(limit)}`,
      };
    }
    if (!overlays[layer]) {
      const legend = "This layer is not available for this view";
      return { getColour: (offset) => getIntensity(after, offset), legend };
    }
    const sample = createSampler(overlays[layer]);
    if (layer === "oversmoothed") {
      const highlight = ([red, green, blue]) => [128 + red / 2, 25 + green / 2, blue / 2];
      return {
        getColour: (offset, y, x) =>
          sample(y, x, 0) ? highlight(getIntensity(after, offset)) : getIntensity(after, offset),
        legend: "Red marks where more than noise was removed",
      };
    }
    const limit = this.display.maxError;
    return {
      getColour: (offset, y, x) => {
        const squares = channels.reduce((sum, channel) => sum + sample(y, x, channel) ** 2, 0);
        const heat = (3 * Math.sqrt(squares / channels.length)) / (limit || 1);
        return [255 * heat, 255 * (heat - 1), 255 * (heat - 2)];
      },
      legend: `Black to white is an RMS error of 0 to ${formatNumber(limit)}`,
    };
  }

  drawImage(getColour) {
    const [height, width, channelCount] = this.view.after.shape;
    Object.assign(this.canvas, { width, height });
    const image = new ImageData(width, height);
    image.data.fill(255);
    for (let pixel = 0; pixel < width * height; pixel++) {
      const y = (Math.floor(pixel / width) + 0.5) / height;
      const colour = getColour(pixel * channelCount, y, ((pixel % width) + 0.5) / width);
      const [red, green, blue] = Number.isNaN(colour[0]) ? MISSING_COLOUR : colour;
      image.data[4 * pixel] = red;
      image.data[4 * pixel + 1] = green;
      image.data[4 * pixel + 2] = blue;
    }
    this.canvas.getContext("2d").putImageData(image, 0, 0);
  }

  /** Returns the half-open bounds, in cells, of the square around the selected pixel. */
  getRegionBounds() {
    const { cellSize, after } = this.data.traces;
    const size = Math.max(Math.round(this.getNumber("size") / cellSize), 1);
    const [[top, bottom], [left, right]] = ["row", "column"].map((name, axis) => {
      const count = after.shape[1 + axis];
      const centred = Math.round((this.getNumber(name) + 0.5) / cellSize - size / 2);
      const start = Math.max(Math.min(centred, count - size), 0);
      return [start, Math.min(start + size, count)];
    });
    return { top, bottom, left, right };
  }

  drawTrace() {
    const { traces } = this.data;
    const bounds = this.getRegionBounds();
    const figure = this.section.querySelector(".trace");
    const series = ["before", "after"].map((name) =>
      computeTrace(traces[name], traces, bounds, this.display.channels),
    );
    const finite = series.flat().filter(Number.isFinite);
    const low = finite.reduce((a, b) => Math.min(a, b), Infinity);
    const high = finite.reduce((a, b) => Math.max(a, b), -Infinity);
    figure.querySelectorAll("polyline").forEach((line, index) => {
      const points = series[index].flatMap((value, frame) =>
        Number.isFinite(value)
          ? [`${frame / (series[index].length - 1)},${(high - value) / (high - low || 1)}`]
          : [],
      );
      line.setAttribute("points", points.join(" "));
    });
    // The labels need more digits when the trace varies little about a large mean.
    const digits = 3 + Math.min(Math.max(Math.ceil(Math.log10(Math.abs(high) / (high - low))) || 0, 0), 9);
    figure.querySelector(".high").textContent = finite.length ? formatNumber(high, digits) : "No data";
    figure.querySelector(".low").textContent = finite.length ? formatNumber(low, digits) : "";

    const [height, width] = traces.frameShape;
    const [top, left] = [bounds.top * traces.cellSize, bounds.left * traces.cellSize];
    const bottom = Math.min(bounds.bottom * traces.cellSize, height);
    const right = Math.min(bounds.right * traces.cellSize, width);
    figure.querySelector(".region-note").textContent =
      `Mean of rows ${top}–${bottom - 1} and columns ${left}–${right - 1}`;
    const { plane, origin, stride, after } = this.view;
    const toPercent = (pixels, axis) => `${(100 * pixels) / (stride * after.shape[axis])}%`;
    const outline = this.section.querySelector(".region");
    outline.hidden = plane !== "XY";
    Object.assign(outline.style, {
      top: toPercent(top - origin[0], 0),
      left: toPercent(left - origin[1], 1),
      height: toPercent(bottom - top, 0),
      width: toPercent(right - left, 1),
    });
  }
}

for (const section of document.querySelectorAll("section.viewer")) {
  const data = JSON.parse(section.querySelector("script").textContent);
  await Promise.all([...data.views, data.traces ?? {}].map(decodeProperties));
  new Viewer(section, data);
  section.setAttribute("aria-busy", "false");
}
