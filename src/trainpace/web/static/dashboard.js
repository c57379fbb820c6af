// What the dashboard's pages share: none outlives its data, and each one's address says what it shows.
"use strict";
(() => {
  const { element, parameter, setParameters } = trainpace;
  const { root, version } = document.body.dataset;

  trainpace.load = (src) =>
    new Promise((onload, onerror) => document.head.append(element("script", { src, onload, onerror })));

  // A browser shows a page that it has kept on Back, and a static one whenever its host allows it.
  addEventListener("pageshow", async ({ persisted }) => {
    if (!version) return persisted && location.reload();
    if (!persisted && performance.getEntriesByType("navigation")[0]?.type === "reload") return;
    await trainpace.load(`${root}version.js?${Date.now()}`).catch(() => {});
    if ((trainpace.siteVersion ?? version) !== version) location.reload();
  });

  // "The newest commit" would come to mean another.
  trainpace.showPair = ({ base, head, title }) => {
    setParameters({ base, head });
    document.title = `${title} · trainpace`;
    for (const select of document.querySelectorAll("form select")) {
      const name = { base, head }[select.name];
      if (![...select.options].some((option) => option.value === name)) select.add(new Option(name));
      select.value = name;
    }
  };
  if (document.getElementById("pair")) trainpace.showPair(document.getElementById("pair").dataset);

  // The tabs of a case's other metrics keep the chart's zoom and point.
  function keepParameters() {
    for (const link of document.querySelectorAll("[data-keeps] a")) {
      const names = link.parentElement.dataset.keeps.split(" ").filter(parameter);
      link.search = new URLSearchParams(names.map((name) => [name, parameter(name)]));
    }
  }
  document.addEventListener("parameters", keepParameters);
  keepParameters();

  const target = location.hash && document.getElementById(location.hash.slice(1));
  if (target && target.closest("details")) {
    target.closest("details").open = true;
    target.closest("details").scrollIntoView();
  }

  const search = document.getElementById("search");
  search?.addEventListener("change", ({ target }) => target.options && search.submit());
})();
