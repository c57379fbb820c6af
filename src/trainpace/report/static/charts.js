// Gives each chart its zoom, its read-out and its keys, and keeps them in the URL.
"use strict";
(() => {
  const { element, formatValue, parameter, setParameters } = trainpace;
  const site = document.body.dataset;
  const link = (href, text) => element("a", { href }, text);
  Bokeh.set_log_level("warn");

  class Chart {
    constructor(figure, suffix) {
      this.figure = figure;
      this.box = figure.querySelector(".plot");
      this.names = { zoom: `zoom${suffix}`, point: `point${suffix}` };
      this.data = JSON.parse(figure.querySelector("script").textContent);
      this.data.window = () => this.window();
      this.curves = this.data.curves.filter((curve) => curve.style !== "guide");
      this.xs = [...new Set(this.curves.flatMap((curve) => curve.x))].sort((a, b) => a - b);
      this.whole = [this.xs[0], this.xs.at(-1)];
      this.separator = this.data.stamps ? ".." : "_";
      const ends = (parameter(this.names.zoom) ?? "").split(this.separator);
      this.range = this.within(this.find(ends[0]) ?? this.whole[0], this.find(ends[1], true) ?? this.whole[1]);
      const pinned = this.find(parameter(this.names.point));
      this.pinned = this.xs.includes(pinned) ? pinned : null;
      this.addControls();
    }

    // What the URL calls a place: a step by its number, and a history's point by its commit.
    address(x) {
      const { stamps } = this.data;
      return stamps && x !== null ? (stamps.addresses[x - stamps.first] ?? stamps.commits[x - stamps.first]) : x;
    }

    // If the very point is gone, another of its commit stands in: the nearest in time, or the first.
    find(address, last = false) {
      const { stamps } = this.data;
      if (!address) return null;
      if (!stamps) return Number.isFinite(Number(address)) ? Number(address) : null;
      const exact = this.xs.find((x) => this.address(x) === address);
      if (exact !== undefined) return exact;
      const [, commit, time] = /^(.*?)(?:@([-\d]+T[\d:]+)(?:@\d+)?)?$/s.exec(address);
      const start = /^[0-9a-f]{7,}$/i.test(commit) && commit.toLowerCase().slice(0, 12);
      const isIt = (name) => name && (name === commit || (start && name.startsWith(start)));
      const same = this.xs.filter((x) => isIt(stamps.commits[x - stamps.first]));
      const apart = (x) => Math.abs(Date.parse(`${stamps.times[x - stamps.first].replace(" ", "T")}Z`) - Date.parse(`${time}Z`));
      return (time ? same.sort((a, b) => apart(a) - apart(b))[0] : same.at(last ? -1 : 0)) ?? null;
    }

    async draw() {
      this.plot?.remove();
      this.plot = null;
      this.plot = await trainpace.plot(this.box, this.data, (from, to) => this.zoom(from, to));
      this.read(this.pinned);
      this.showZoom();
      this.figure.dataset.drawn = "";
    }

    addControls() {
      const button = (text, ariaLabel, onclick) =>
        element("button", { type: "button", title: ariaLabel, ariaLabel, onclick }, text);
      this.buttons = [
        button("←", "Earlier", () => this.shift(-0.5)),
        button("→", "Later", () => this.shift(0.5)),
        button("+", "Zoom in", () => this.scale(0.5)),
        button("−", "Zoom out", () => this.scale(2)),
        button("All", "Show all", () => this.zoom()),
      ];
      const caption = this.figure.querySelector("figcaption");
      const ariaLabel = `${caption.textContent}. Arrow keys move along the points, + and - zoom.`;
      if (!this.data.ticks.length) caption.append(element("span", { className: "zoom" }, ...this.buttons));
      this.readout = element("p", { className: "readout", ariaLive: "polite" });
      this.box.after(this.readout);
      Object.assign(this.box, { tabIndex: 0, role: "group", ariaLabel });
      const under = (event) => this.nearest(this.plot.xAt(event.clientX));
      let pressed = 0;
      this.box.onpointerdown = (event) => (pressed = event.clientX);
      this.box.onclick = (event) => this.plot && Math.abs(event.clientX - pressed) < 5 && this.pin(under(event));
      this.box.onpointermove = (event) => this.plot && !event.buttons && this.read(under(event));
      this.box.onpointerleave = () => this.read(this.pinned);
      this.box.ondblclick = () => this.zoom();
      this.box.onkeydown = (event) => this.press(event);
    }

    press(event) {
      const at = this.xs.indexOf(this.pinned ?? this.nearest(this.range[1]));
      const move = (to) => () => this.pin(this.xs[Math.min(Math.max(to, 0), this.xs.length - 1)]);
      const step = this.pinned === null ? 0 : 1;
      const action = {
        ArrowLeft: move(at - step),
        ArrowRight: move(at + step),
        Home: move(0),
        End: move(this.xs.length),
        Escape: () => this.pin(null),
        Enter: () => this.readout.querySelector("a")?.click(),
        "+": () => this.scale(0.5),
        "=": () => this.scale(0.5),
        "-": () => this.scale(2),
        0: () => this.zoom(),
      }[event.key];
      if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      action();
    }

    nearest(x) {
      return this.xs.reduce((best, next) => (Math.abs(next - x) < Math.abs(best - x) ? next : best));
    }

    // A range of whole numbers inside the data; all of it where the request makes no sense.
    within(from, to) {
      const [first, last] = this.whole;
      if (!(to > from && to > first && from < last) || this.data.ticks.length) return this.whole;
      const width = Math.min(Math.max(Math.round(to - from), 2), last - first);
      const start = Math.min(Math.max(Math.round(from), first), last - width);
      return [start, start + width];
    }

    zoom(from, to) {
      this.range = this.within(from, to);
      this.plot?.show(...this.window());
      setParameters({ [this.names.zoom]: this.showZoom() ? this.range.map((x) => this.address(x)).join(this.separator) : null });
    }

    showZoom() {
      const [from, to] = this.range;
      const [early, late] = [from > this.whole[0], to < this.whole[1]];
      const usable = [early, late, to - from > 2, early || late, early || late];
      // aria-disabled, since a button that is disabled loses the keyboard's focus.
      this.buttons.forEach((button, index) => (button.ariaDisabled = String(!usable[index])));
      return early || late;
    }

    scale(factor) {
      const [from, to] = this.range;
      const inView = this.pinned !== null && this.pinned >= from && this.pinned <= to;
      const centre = inView ? this.pinned : this.data.stamps && to === this.whole[1] ? to : (from + to) / 2;
      this.zoom(centre - ((to - from) * factor) / 2, centre + ((to - from) * factor) / 2);
    }

    shift(share) {
      const by = (this.range[1] - this.range[0]) * share;
      this.zoom(this.range[0] + by, this.range[1] + by);
    }

    // Both axes. Values fit what is in view, but a warm-up may not flatten the steady state.
    window() {
      const { data } = this;
      const [from, to] = this.range;
      const values = (start) => [
        ...data.curves.flatMap((curve) =>
          [curve.y, curve.low ?? [], curve.high ?? []].flatMap((all) =>
            all.filter((_, index) => curve.x[index] >= start && curve.x[index] <= to),
          ),
        ),
        ...data.bands.flatMap((band) => (band.x.at(-1) >= start && band.x[0] <= to ? [...band.low, ...band.high] : [])),
      ].filter(Number.isFinite);
      const ends = (all) => [all.reduce((a, b) => Math.min(a, b)), all.reduce((a, b) => Math.max(a, b))];
      const [everything, steady] = [values(from), values(Math.max(from, data.warmup ?? from))];
      let [low, high] = everything.length ? ends(everything) : [0, 1];
      if (steady.length) {
        const [least, most] = ends(steady);
        const room = Math.max(most - least, Math.abs(most) * 0.5);
        [low, high] = [Math.max(low, least - room), Math.min(high, most + room)];
      }
      const middle = low / 2 + high / 2;
      const margin = data.marks.length ? 1.35 : 1.15;
      const reach = margin * Math.max(high / 2 - low / 2, (Math.abs(middle) * data.leastSpan) / 2) || 1;
      const pad = Math.max((to - from) * 0.015, 0.5);
      const across = data.ticks.length ? [from / 1.15, to * 1.15] : [from - pad, to + pad];
      if (data.fromZero) return [across, [Math.min(0, low), high * 1.1 || 1]];
      const floor = middle - reach;
      return [across, [low >= 0 && !data.marks.length ? Math.max(floor, 0) : floor, middle + reach]];
    }

    pin(x) {
      this.pinned = x;
      setParameters({ [this.names.point]: this.address(x) });
      if (x !== null && (x < this.range[0] || x > this.range[1])) {
        const half = (this.range[1] - this.range[0]) / 2;
        this.zoom(x - half, x + half);
      }
      this.read(x);
    }

    read(x) {
      const { data } = this;
      const valueOf = (curve) => curve.y[curve.x.indexOf(x)] ?? null;
      this.plot?.point(x, this.curves.length === 1 ? valueOf(this.curves[0]) : null);
      if (x === null) {
        const links = data.stamps?.runs.length ? " for its run and commit" : "";
        const asked = parameter(this.names.point);
        const gone = asked ? `No point here is of ${asked}: it did not run, is excluded, or is older. ` : "";
        const idle = data.stamps ? `${gone}Select a point${links}.` : element("span", { className: "axis" }, data.xTitle);
        return this.readout.replaceChildren(idle);
      }
      const index = x - (data.stamps?.first ?? 0);
      const where = data.stamps ? `${data.stamps.times[index]} UTC` : (new Map(data.ticks).get(x) ?? `${data.xTitle} ${x}`);
      const values = this.curves.filter((curve) => valueOf(curve) !== null).map((curve) =>
        element("b", {}, (this.curves.length > 1 ? `${curve.label} ` : "") + formatValue(valueOf(curve), data.unit)),
      );
      const marks = data.marks.filter((mark) => mark.x === x).map((mark) => element("b", {}, mark.text || mark.name));
      const links = data.stamps ? this.links(index) : [];
      this.readout.replaceChildren(element("span", {}, where), ...values, ...marks, ...links);
    }

    links(index) {
      const { commits, runs } = this.data.stamps;
      const commit = commits[index];
      const links = runs[index] ? [link(`${site.root}runs/${runs[index]}.html`, "run")] : [];
      if (!commit) return links;
      const name = `commit ${commit.slice(0, 10)}`;
      const linked = site.commits && /^[0-9a-f]{7,64}$/i.test(commit);
      links.push(linked ? link(site.commits + commit, name) : element("span", {}, name));
      const base = commits.slice(0, index).findLast((earlier) => earlier && earlier !== commit);
      if (base && site.root !== undefined) {
        const query = new URLSearchParams({ base, head: commit });
        links.push(link(`${site.root}compare.html?${query}`, "compare with the one before"));
      }
      return links;
    }
  }

  // The first chart is drawn at once, and each other when it is near the screen, one at a time.
  const charts = new Map();
  const figures = [...document.querySelectorAll("figure.chart")];
  let queue = Promise.resolve();
  const draw = (chart) => (queue = queue.then(() => chart.draw()).catch(reportError));
  function start(figure) {
    const number = figures.indexOf(figure);
    charts.set(figure, new Chart(figure, number ? number + 1 : ""));
    draw(charts.get(figure));
  }
  const watcher = new IntersectionObserver(
    (entries) => {
      for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
        watcher.unobserve(target);
        start(target);
      }
    },
    { rootMargin: "600px" },
  );
  figures.forEach((figure, number) => (number ? watcher.observe(figure) : start(figure)));
  document.addEventListener("theme", () => charts.forEach(draw));
})();
