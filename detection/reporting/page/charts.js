// Reads out a chart's values where the pointer or the arrow keys are.

class Chart {
  constructor(figure) {
    this.figure = figure;
    this.plot = figure.querySelector("svg");
    this.values = JSON.parse(figure.dataset.values);
    [this.left, this.right, this.bottom, this.top] = JSON.parse(figure.dataset.extent);
    this.rest = this.places().at(-1); // where it reads when the pointer is elsewhere
    this.choose = (x) => this.restAt(x);
    this.plot.addEventListener("pointermove", (event) => this.read(this.under(event)));
    this.plot.addEventListener("pointerleave", () => this.read(this.rest));
    this.plot.addEventListener("click", (event) => this.choose(this.under(event)));
    this.plot.addEventListener("keydown", (event) => {
      const places = this.places();
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step || event.altKey) return;
      event.preventDefault();
      this.choose(places[places.indexOf(this.rest) + step] ?? this.rest);
    });
    this.read(this.rest);
  }

  places() {
    const all = Object.values(this.values).flatMap((points) => points.map(([x]) => x));
    return [...new Set(all)].sort((a, b) => a - b);
  }

  across = (x) => (320 * (x - this.left)) / (this.right - this.left);
  up = (y) => (170 * (this.top - y)) / (this.top - this.bottom);

  under(event) {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(this.plot.getScreenCTM().inverse());
    return this.places().reduce((a, b) => (Math.abs(this.across(b) - x) < Math.abs(this.across(a) - x) ? b : a));
  }

  restAt(x) {
    this.read((this.rest = x));
  }

  // Takes the place of the lines that the page came with. A value of null is a gap.
  draw(values) {
    this.values = values;
    const lines = Object.values(values).map((points, index) => {
      const drawn = points.filter(([, y]) => y !== null).map(([x, y]) => [this.across(x), this.up(y)]);
      return svg("g", { class: `line${index}` }, svg("polyline", { points: drawn.join(" ") }));
    });
    this.plot.querySelectorAll(":scope > [class^=line]").forEach((line) => line.remove());
    this.plot.querySelector(".cursor").before(...lines);
  }

  read(x) {
    const place = (at) => `${this.figure.dataset.across} ${this.right > 1 ? Math.round(at) : at.toFixed(2)}`;
    const marks = [svg("path", { d: `M${this.across(x)} 0V170` })];
    const entries = Object.entries(this.values).map(([name, points], index) => {
      const [at, y] = points.reduce((a, b) => (Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a));
      if (y !== null) marks.push(svg("circle", { class: `line${index}`, cx: this.across(at), cy: this.up(y), r: 4 }));
      const value = y === null ? "–" : y && Math.abs(y) < 0.01 ? y.toExponential(2) : y.toFixed(3);
      const key = Object.assign(html("b", "━"), { className: `line${index}` });
      return html("span", key, ` ${name} `, html("b", value), at === x ? " " : ` (${place(at)}) `);
    });
    this.plot.querySelector(".cursor").replaceChildren(...marks);
    this.figure.querySelector(".legend").replaceChildren(html("span", `At ${place(x)}: `), ...entries);
  }
}

const charts = new Map([...document.querySelectorAll(".chart")].map((figure) => [figure, new Chart(figure)]));
