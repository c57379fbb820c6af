// Draws each differential flame graph from the data beside it. A click zooms, and a search dims.
"use strict";
(() => {
  const { element, formatValue } = trainpace;
  const ROW = 20; // pixels
  const NARROWEST = 0.0015; // of the width

  function treeOf(rows) {
    const root = { name: "one step", where: "", base: 0, head: 0, children: [], parent: null };
    const path = [root];
    for (const [depth, name, where, base, head] of rows) {
      path.length = Math.min(Math.max(depth, 0) + 1, path.length);
      const parent = path.at(-1);
      const node = { name, where, base, head, children: [], parent };
      parent.children.push(node);
      path.push(node);
      if (parent === root) [root.base, root.head] = [root.base + base, root.head + head];
    }
    return root;
  }

  function describe({ name, where, base, head }) {
    const extra = `${head < base ? "-" : "+"}${formatValue(Math.abs(head - base), "s")}`;
    return `${name} ${where}: ${formatValue(base, "s")} → ${formatValue(head, "s")} (${extra})`;
  }

  function show(figure) {
    const root = treeOf(JSON.parse(figure.querySelector("script").textContent));
    const [plot, search, side, readout] = [".frames", "input", "select", "output"].map((selector) =>
      figure.querySelector(selector),
    );
    const change = Math.max(Math.abs(root.head - root.base), 0.1 * root.base);
    let zoomed = root;

    const matches = (node) =>
      `${node.name} ${node.where}`.toLowerCase().includes(search.value.trim().toLowerCase());

    // A match within a match is not counted again.
    const matched = (node) =>
      node !== root && matches(node)
        ? [node.base, node.head]
        : node.children.map(matched).reduce((a, b) => [a[0] + b[0], a[1] + b[1]], [0, 0]);

    function box(node, depth, left, width) {
      const extra = node.head - node.base;
      const button = element("button", { type: "button", title: describe(node) }, node.name);
      button.className = extra > 0 ? "bad" : "plain";
      button.classList.toggle("dimmed", !matches(node));
      button.style.cssText = `left:${100 * left}%;width:${100 * width}%;top:${depth * ROW}px`;
      button.style.setProperty("--heat", `${55 * Math.sqrt(Math.min(Math.abs(extra) / change, 1))}%`);
      button.onclick = () => {
        zoomed = node;
        draw().get(node)?.focus({ preventScroll: true });
      };
      button.onfocus = button.onpointerenter = () => (readout.value = describe(node));
      return button;
    }

    function draw() {
      const boxes = new Map();
      const ancestors = [];
      for (let node = zoomed.parent; node; node = node.parent) ancestors.unshift(node);
      ancestors.forEach((node, depth) => boxes.set(node, box(node, depth, 0, 1)));
      let rows = 0;
      const whole = zoomed[side.value];
      (function place(node, depth, left) {
        const width = node === zoomed ? 1 : node[side.value] / whole;
        if (!(width >= NARROWEST)) return;
        boxes.set(node, box(node, depth, left, width));
        rows = Math.max(rows, depth + 1);
        for (const child of node.children) {
          place(child, depth + 1, left);
          left += child[side.value] / whole;
        }
      })(zoomed, ancestors.length, 0);
      plot.replaceChildren(element("div", { style: `height:${rows * ROW}px` }, ...boxes.values()));
      const [base, head] = matched(root);
      const found = { name: "matches of", where: search.value.trim(), base, head };
      readout.value = describe(found.where ? found : zoomed);
      return boxes;
    }

    search.oninput = side.onchange = draw;
    draw();
  }

  trainpace.drawFlames = () => document.querySelectorAll("figure.flame").forEach(show);
  trainpace.drawFlames();
})();
