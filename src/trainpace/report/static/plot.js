// Draws one chart with BokehJS. Users' text never reaches it: legends and read-outs are HTML.
"use strict";
trainpace.plot = async (box, data, onZoom) => {
  const M = Bokeh.Models;
  const DASHES = [[], [7, 4], [2, 4], [8, 4, 2, 4]];
  const MARKERS = ["circle", "square", "diamond", "triangle"];
  const SHAPES = {
    regression: ["triangle", "bad"],
    improvement: ["square", "good"],
    change: ["inverted_triangle", "quiet"],
    accepted: ["diamond", "doubt"],
    failed: ["x", "bad"],
    excluded: ["circle", "quiet"],
  };

  // A canvas needs the colour that the theme gives a variable, not the variable.
  function colour(name) {
    box.style.color = `var(--${name})`;
    return getComputedStyle(box).color;
  }
  const [quiet, rule, card] = ["quiet", "line", "card"].map(colour);
  const logarithmic = data.ticks.length > 0;
  const x = new M.Range1d();
  const y = new M.Range1d();
  const plot = new M.Plot({
    x_range: x,
    y_range: y,
    x_scale: logarithmic ? new M.LogScale() : new M.LinearScale(),
    // Marks keep to the top and bottom of the frame, whatever the values are.
    extra_y_ranges: { frame: new M.Range1d({ start: 0, end: 1 }) },
    sizing_mode: "stretch_both",
    title: null,
    toolbar_location: null,
    background_fill_color: null,
    border_fill_color: null,
    outline_line_color: null,
    min_border_right: 12,
    context_menu: null,
  });

  function add(Glyph, columns, style, options = {}) {
    const numbers = Object.entries(columns).map(([key, all]) => [key, all.map((value) => value ?? NaN)]);
    const source = new M.ColumnDataSource({ data: Object.fromEntries(numbers) });
    const fields = Object.fromEntries(Object.keys(columns).map((field) => [field, { field }]));
    plot.add_glyph(new Glyph({ ...fields, ...style }), source, options);
    return source;
  }

  function axis(side, ticker, label) {
    const formatter = new M.BasicTickFormatter();
    formatter.doFormat = label;
    const made = new M.LinearAxis({
      ticker,
      formatter,
      axis_line_color: side === "below" ? rule : null,
      major_tick_line_color: side === "below" ? rule : null,
      major_tick_in: 0,
      minor_tick_line_color: null,
      major_label_policy: new M.NoOverlap(),
      major_label_text_color: quiet,
      major_label_text_font: getComputedStyle(box).fontFamily,
      major_label_text_font_size: "12px",
    });
    plot.add_layout(made, side);
    return made;
  }

  const plain = (value) => value.toLocaleString("en-US", { maximumSignificantDigits: 9 });

  // Where layouts' names would collide, their numbers of devices stand in. The read-out has both.
  function sizeLabels(ticks) {
    const names = ticks.map((tick) => new Map(data.ticks).get(tick));
    const pixels = (box.clientWidth - 80) / Math.log(x.end / x.start);
    const fits = (name, at) => !at || Math.log(ticks[at] / ticks[at - 1]) * pixels > 3.8 * (name + names[at - 1]).length + 8;
    return names.every(fits) ? names : ticks.map(plain);
  }

  function xLabels(ticks) {
    if (logarithmic) return sizeLabels(ticks);
    if (!data.stamps) return ticks.map(plain);
    const times = ticks.map((tick) => data.stamps.times[tick - data.stamps.first] ?? "");
    const days = times.filter(Boolean).map((time) => time.slice(0, 10));
    const distinct = new Set(days).size === days.length;
    return times.map((time) => (distinct ? time.slice(0, 10) : time.slice(5)));
  }

  function yLabels(ticks) {
    const [factor, unit] = trainpace.shortUnit(Math.max(...ticks.map(Math.abs)), data.unit);
    const ending = ["s", "MiB"].includes(data.unit) ? ` ${unit}` : ["%", "×"].includes(unit) ? unit : "";
    return ticks.map((tick) => plain(tick * factor) + ending);
  }

  const xTicker = logarithmic
    ? new M.FixedTicker({ ticks: data.ticks.map(([tick]) => tick) })
    : new M.BasicTicker({ min_interval: 1, desired_num_ticks: Math.max(2, Math.floor(box.clientWidth / (data.stamps ? 150 : 90))) });
  const yTicker = new M.BasicTicker({ desired_num_ticks: 5 });
  axis("below", xTicker, xLabels);
  axis("left", yTicker, yLabels);
  plot.add_layout(new M.Grid({ dimension: 1, ticker: yTicker, grid_line_color: rule, grid_line_alpha: 0.7 }));

  if (data.warmup !== null) {
    const shade = { fill_color: quiet, fill_alpha: 0.16, line_color: null, level: "underlay" };
    plot.add_layout(new M.BoxAnnotation({ right: data.warmup, ...shade }));
  }
  if (data.bands.length) {
    const xs = data.bands.map((band) => [...band.x, ...band.x.toReversed()]);
    const ys = data.bands.map((band) => [...band.high, ...band.low.toReversed()]);
    add(M.Patches, { xs, ys }, { fill_color: colour("c0"), fill_alpha: 0.13, line_color: null });
    const levels = { xs: data.bands.map((band) => band.x), ys: data.bands.map((band) => band.level) };
    add(M.MultiLine, levels, { line_color: quiet, line_width: 1.2, line_dash: [4, 4] });
  }

  data.curves.forEach((curve, number) => {
    const guide = curve.style === "guide";
    const ink = guide ? quiet : colour(`c${number % 4}`);
    const crowded = curve.x.length > 150;
    const line = { line_color: ink, line_width: guide || crowded ? 1.2 : 1.8, line_join: "round" };
    const dash = guide ? [4, 4] : DASHES[number % 4];
    const alpha = crowded && curve.style === "dots" ? 0.45 : 1;
    add(M.Line, { x: curve.x, y: curve.y }, { ...line, line_dash: dash, line_alpha: alpha });
    if (curve.low) add(M.Segment, { x0: curve.x, x1: curve.x, y0: curve.low, y1: curve.high }, line);
    if (curve.style !== "dots") return;
    const dot = { marker: MARKERS[number % 4], size: crowded ? 3 : 6, fill_color: ink, line_color: null };
    add(M.Scatter, { x: curve.x, y: curve.y }, dot);
  });

  for (const [kind, [marker, tone]] of Object.entries(SHAPES)) {
    const at = data.marks.filter((mark) => mark.kind === kind).map((mark) => mark.x);
    if (!at.length) continue;
    const ink = colour(tone);
    const single = kind === "failed" || kind === "excluded";
    const height = single ? 0.04 : kind === "accepted" ? 0.9 : 0.96;
    const style = { marker, size: kind === "accepted" ? 13 : 10, line_color: ink, line_width: single ? 2 : 1 };
    const inFrame = { y_range_name: "frame" };
    const upright = { y0: 0, y1: height, line_color: ink, line_alpha: 0.6, line_dash: [2, 3] };
    if (!single) add(M.Segment, { x0: at, x1: at }, upright, inFrame);
    add(M.Scatter, { x: at }, { y: height, fill_color: single ? card : ink, ...style }, inFrame);
  }

  const cursor = new M.Span({ dimension: "height", line_color: quiet, line_alpha: 0.6, visible: false });
  plot.add_layout(cursor);
  const ring = add(M.Scatter, { x: [], y: [] }, { size: 12, fill_color: null, line_color: colour("text"), line_width: 2 });

  // A finger that drags must scroll the page, so phones zoom with the buttons.
  if (!matchMedia("(pointer: coarse)").matches && !logarithmic) {
    const zoom = new M.BoxZoomTool({ dimensions: "width" });
    plot.add_tools(zoom);
    plot.toolbar.active_drag = zoom;
    plot.on_event("rangesupdate", () => onZoom(x.start, x.end));
  }

  function show([left, right], [low, high]) {
    x.setv({ start: left, end: right });
    y.setv({ start: low, end: high });
  }
  show(...data.window());

  const page = new (Bokeh.require("document").Document)();
  page.add_root(plot);
  const holder = trainpace.element("div", { ariaHidden: "true" });
  box.replaceChildren(holder);
  const view = (await Bokeh.embed.add_document_standalone(page, holder)).get_one(plot);
  await view.ready;
  return {
    show,
    xAt: (clientX) => view.frame.x_scale.invert(clientX - holder.getBoundingClientRect().left),
    point(at, value) {
      cursor.setv({ location: at, visible: at !== null });
      ring.data = at === null || value === null ? { x: [], y: [] } : { x: [at], y: [value] };
    },
    remove: () => page.clear(),
  };
};
