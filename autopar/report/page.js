// A notebook runs this once for each plan that it shows, so each report is set up only once.
for (const report of document.querySelectorAll(".autopar:not([data-ready])")) {
  report.dataset.ready = "";

  for (const heading of report.querySelectorAll(".scroll th")) {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    heading.append(button);
    button.addEventListener("click", () => {
      const isFigure = heading.classList.contains("figure");
      const descending = heading.ariaSort ? heading.ariaSort === "ascending" : isFigure;
      for (const other of heading.parentNode.cells) other.ariaSort = null;
      heading.ariaSort = descending ? "descending" : "ascending";
      const body = heading.closest("table").tBodies[0];
      const order = (a, b) =>
        isFigure ? a.dataset.value - b.dataset.value : a.textContent.localeCompare(b.textContent);
      const cells = [...body.rows].map((row) => row.cells[heading.cellIndex]);
      cells.sort((a, b) => (descending ? order(b, a) : order(a, b)));
      body.append(...cells.map((cell) => cell.parentNode));
    });
  }

  for (const choice of report.querySelectorAll(".maps select")) {
    const maps = choice.parentNode.querySelectorAll("figure");
    choice.hidden = false;
    choice.addEventListener("change", () =>
      maps.forEach((map, index) => (map.hidden = index !== choice.selectedIndex)),
    );
  }
}
