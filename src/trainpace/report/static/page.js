// What every page has: the theme, the state in its URL, and numbers written as trainpace does.
"use strict";
const trainpace = (() => {
  const root = document.documentElement;
  const dark = matchMedia("(prefers-color-scheme: dark)");
  const themeChanged = () => document.dispatchEvent(new Event("theme"));
  root.classList.add("scripts");

  // Storage is refused in sandboxed frames and some private windows.
  try {
    const theme = localStorage.getItem("trainpace-theme");
    if (theme) root.dataset.theme = theme;
  } catch {}
  dark.addEventListener("change", themeChanged);
  document.addEventListener("click", (event) => {
    if (!event.target.closest("#theme")) return;
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : dark.matches;
    root.dataset.theme = isDark ? "light" : "dark";
    try {
      localStorage.setItem("trainpace-theme", root.dataset.theme);
    } catch {}
    themeChanged();
  });

  const parameter = (name) => new URLSearchParams(location.search).get(name);

  function setParameters(values) {
    const url = new URL(location.href);
    for (const [name, value] of Object.entries(values)) {
      if (value === null || value === "") url.searchParams.delete(name);
      else url.searchParams.set(name, value);
    }
    try {
      history.replaceState(null, "", url);
    } catch {}
    document.dispatchEvent(new Event("parameters"));
  }

  // From the URL. A link to "what failed" must show nothing once nothing does, and not everything.
  function fill(field) {
    const value = parameter(field.name) ?? "";
    if (field.options && ![...field.options].some((option) => option.value === value)) field.add(new Option(value, value));
    field.value = value;
  }

  // Children that are strings become text nodes, never markup.
  function element(name, properties, ...children) {
    const made = Object.assign(document.createElement(name), properties);
    made.append(...children);
    return made;
  }

  const SMALLER = new Map([["s", [1000, ["ms", "µs", "ns"]]], ["MiB", [1024, ["KiB", "B"]]]]);

  // The factor and the unit that keep a number of this size short.
  function shortUnit(value, unit) {
    const [step, names] = SMALLER.get(unit) ?? [1, []];
    let factor = 1;
    for (const name of names) {
      if (value !== 0 && Math.abs(value * factor) < 1) [factor, unit] = [factor * step, name];
    }
    return [factor, unit];
  }

  const fixed = (value, digits) =>
    value.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits });

  function formatValue(value, unit) {
    if (value === null) return "–";
    const [factor, name] = shortUnit(value, unit);
    const size = Math.abs(value * factor);
    const number = size >= 1000 && size < 1e12 ? fixed(value * factor, 0) : (value * factor).toPrecision(4);
    return `${value ? number : 0} ${name}`.trim();
  }

  function formatChange(change) {
    if (change === null) return "–";
    const size = Math.abs(change);
    const digits = size >= 10 ? 0 : size > 0 && size < 0.005 ? 2 : 1;
    return `${change < 0 ? "-" : "+"}${fixed(size * 100, digits)}%`;
  }

  return { parameter, setParameters, fill, element, shortUnit, formatValue, formatChange };
})();
