// Two commits in a static site, from the files of site_pairs.py. A pair that was not judged shows its
// values and their change. This has no statistics, so it calls nothing worse, better or unchanged.
"use strict";
(async () => {
  const { element, formatChange, formatValue, parameter, stored } = trainpace;
  const MIN_LAUNCHES = 3;
  const place = document.getElementById("compared");
  const banner = (text, tone) => element("p", { className: `banner ${tone}` }, text);
  const cut = (name, length) => (/^[0-9a-f]+$/.test(name) ? name.slice(0, length) : name);

  // As Commits.find does.
  function find(typed) {
    const name = new Map(stored.aliases).get(typed) ?? typed;
    const started = stored.commits.filter((commit) => typed.length >= 4 && commit.name.startsWith(typed.toLowerCase()));
    return stored.commits.find((commit) => commit.name === name) ?? (started.length === 1 ? started[0] : null);
  }

  trainpace.files = {};
  async function read(address) {
    await trainpace.load(address);
    return trainpace.files[address.split("?")[0]];
  }

  function verdict(base, head) {
    if (head < 0) return ["✗ failed", "bad"];
    if (head === 0) return ["- missing", "doubt"];
    if (base <= 0) return ["+ new", "plain"];
    return Math.min(base, head) < MIN_LAUNCHES ? ["? inconclusive", "doubt"] : ["not judged", "plain"];
  }

  function row([key, , metric, unit], before, after, launches) {
    const [text, tone] = verdict(...launches);
    const known = before !== null && after !== null && (before !== 0 || after === 0);
    const cells = [
      ["verdict", element("span", { className: `pill ${tone}` }, text)],
      ["metric", element("a", { href: `series/${key}.html` }, metric)],
      ["base", formatValue(before, unit)],
      ["head", formatValue(after, unit)],
      ["change", formatChange(known ? (after - before) / (Math.abs(before) || 1) : null)],
    ].map(([label, content], index) => {
      const cell = element("td", { className: index > 1 ? "number" : "" }, content);
      if (index > 1) cell.dataset.label = label;
      return cell;
    });
    return element("tr", {}, ...cells);
  }

  function table(sides) {
    const groups = new Map();
    stored.series.forEach((series) => {
      const cells = sides.map((side) => side[series[0]] ?? [null, 0]);
      const launches = cells.map(([, count]) => count);
      if (launches.every((count) => count === 0)) return;
      const values = cells.map(([value, count]) => (count > 0 ? value : null));
      const title = element("tr", { className: "group" }, element("th", { colSpan: 5, scope: "rowgroup" }, series[1]));
      if (!groups.has(series[1])) groups.set(series[1], element("tbody", {}, title));
      groups.get(series[1]).append(row(series, ...values, launches));
    });
    const titles = ["verdict", "metric", "base", "head", "change"].map((title, index) =>
      element("th", { scope: "col", className: index > 1 ? "number" : "" }, title),
    );
    const failedFirst = [...groups.values()].sort((a, b) => !a.querySelector(".bad") - !b.querySelector(".bad"));
    const head = element("thead", {}, element("tr", {}, ...titles));
    return element("div", { className: "card flush" }, element("table", { className: "stacks" }, head, ...failedFirst));
  }

  async function showValues(base, head) {
    const [from, to] = [base, head].map(({ name }) => cut(name, 10));
    const [first, second] = [base, head].map(({ name }) => cut(name, 12));
    trainpace.showPair({ base: first, head: second, title: `${from} to ${to}` });
    const ways = [element("code", {}, "trainpace serve"), " or ", element("code", {}, `trainpace compare ${from} ${to}`), "."];
    if (!(base.values && head.values)) {
      const which = base.mainline && head.mainline ? "this old" : "that is not in the history";
      return place.append(
        banner(`a commit ${which} is shown only beside the one it was measured with`, "doubt"),
        element("p", { className: "caption" }, "For this pair, use ", ...ways),
      );
    }
    const values = table(await Promise.all([base.values, head.values].map(read)));
    const failed = values.querySelectorAll("tbody:has(.bad)").length;
    const swap = element("a", { href: `compare.html?${new URLSearchParams({ base: second, head: first })}` }, "swap");
    const words = "These are the main line's values, the median of each commit's runs. A verdict needs three launches per side, and ";
    place.append(
      element("p", { className: "byline" }, element("span", {}, `${from} to ${to}`), swap),
      element("h2", {}, "Not measured side by side"),
      failed
        ? banner(`✗ failed: ${failed} case${failed === 1 ? "" : "s"} failed; the changes of the others are not judged`, "bad")
        : banner("the values of both commits, with no verdict on the change", "plain"),
      values,
      element("p", { className: "caption" }, words, ...ways),
    );
  }

  async function show() {
    const unknown = (typed) => place.append(banner(`this site has no runs of the commit '${typed}'`, "doubt"));
    const [typedBase, typedHead] = ["base", "head"].map((name) => parameter(name)?.trim());
    const head = find(typedHead || stored.newest);
    if (!head) return unknown(typedHead);
    const base = find(typedBase || (head.base ?? head.name));
    if (!base) return unknown(typedBase || head.base);
    if (base === head) return place.append(banner("choose two different commits", "doubt"));
    const addressOf = (from, to) => stored.pairs.find((pair) => pair[0] === from.name && pair[1] === to.name)?.[2];
    const address = addressOf(base, head) ?? addressOf(head, base);
    if (!address) return showValues(base, head);
    if (address.endsWith(".html")) return location.replace(address);
    place.innerHTML = await read(address); // the templates have escaped it
    trainpace.showPair(document.getElementById("pair").dataset);
    trainpace.drawFlames();
  }

  await show().catch(() => place.append(banner("a file of this site is missing; reload the page", "doubt")));
})();
