// The overview's search and filters, kept in the URL. They apply to what is wrong, and to the cases.
"use strict";
(() => {
  const form = document.getElementById("filters");
  if (!form) return;

  // The page offers no filter that has but one value. A link may still ask for another.
  for (const name of new URLSearchParams(location.search).keys()) {
    if (!/^(metric|machine|axis\..+)$/.test(name) || form.elements[name] || !trainpace.parameter(name)) continue;
    const any = new Option(`${name.replace("axis.", "")}: any`, "");
    form.querySelector("[type=reset]").before(trainpace.element("select", { name, ariaLabel: name }, any));
  }
  const fields = [...form.querySelectorAll("[name]")];
  const cases = [...document.querySelectorAll("#cases > li")];
  const problems = [...document.querySelectorAll(".problems > li")];

  function apply() {
    const wanted = new Map(fields.map((field) => [field.name, field.value]));
    const allows = (name, value) => !wanted.get(name) || wanted.get(name) === value;
    const words = wanted.get("q").toLowerCase().split(/\s+/);
    const axes = [...wanted.keys()].filter((name) => name.startsWith("axis."));
    const filtered = fields.some((field) => field.value);

    function hasCase({ dataset }) {
      const own = new URLSearchParams(dataset.axes);
      return allows("machine", dataset.machine) && axes.every((axis) => allows(axis, own.get(axis.slice(5))));
    }
    function hasSeries(name, metric, verdict) {
      const text = `${name} ${metric}`.toLowerCase();
      return words.every((word) => text.includes(word)) && allows("metric", metric) && allows("verdict", verdict);
    }

    for (const item of cases) {
      const [name, fits] = [item.firstElementChild.textContent, hasCase(item)];
      const lines = [...item.querySelectorAll(".line")];
      for (const line of lines) line.hidden = !(fits && hasSeries(name, line.dataset.metric, line.dataset.verdict));
      item.hidden = lines.every((line) => line.hidden);
    }
    for (const item of problems) {
      const { name, metrics, verdict } = item.dataset;
      item.hidden = !(hasCase(item) && metrics.split(" ").some((one) => hasSeries(name, decodeURIComponent(one), verdict)));
    }
    const folded = document.querySelector("#wrong details");
    if (folded) folded.open = folded.firstElementChild.hidden = filtered;
    if (problems.length) document.querySelector("#wrong .empty").hidden = problems.some((item) => !item.hidden);

    const shown = cases.filter((item) => !item.hidden).length;
    form.querySelector("[type=reset]").hidden = !filtered;
    form.querySelector("output").value = filtered ? `${shown} of ${cases.length}` : "";
    document.getElementById("nothing").hidden = shown > 0;
    trainpace.setParameters(Object.fromEntries(wanted));
  }

  fields.forEach(trainpace.fill);
  if (fields.some((field) => field.value)) apply();
  form.addEventListener("input", apply);
  form.addEventListener("reset", () => setTimeout(apply));
  form.addEventListener("submit", (event) => event.preventDefault());
})();
