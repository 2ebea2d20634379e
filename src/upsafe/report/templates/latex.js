// A table as LaTeX that needs no package. One that is too wide or too long for a page becomes several.
const LATEX = {
  "\\": "\\textbackslash{}", "^": "\\textasciicircum{}", "~": "\\textasciitilde{}", "<": "\\textless{}",
  ">": "\\textgreater{}", "|": "\\textbar{}", "τ": "$\\tau$", "κ": "$\\kappa$", "−": "$-$", "×": "$\\times$",
  "†": "\\dag{}", "≤": "$\\le$", "≥": "$\\ge$", "λ": "$\\lambda$",
  "`": "\\textasciigrave{}",
};
// Widths are in digits of \footnotesize. The page is that of the class article, which is narrower than most.
const PAGE_WIDTH = 80, PAGE_LINES = 45, COLUMN_GAP = 1.5, WIDEST_COLUMN = 46, LONGEST_WORD = 20;

function asLatex({ header, rows }) {
  const size = (value) => [...String(value ?? "")].reduce((sum, char) => sum + (/[^ -~]|[A-Z@%&mw]/.test(char) ? 1.7 : 1), 0);
  const columnOf = (title, values) => {
    const widest = values.reduce((most, value) => Math.max(most, size(value)), 0);
    const width = Math.ceil(Math.min(WIDEST_COLUMN, Math.max(widest, ...title.split(" ").map(size))));
    return { title, values, width, isText: values.some((value) => typeof value === "string"), wraps: widest > width };
  };
  const widthOf = (columns) => columns.reduce((sum, { width }) => sum + width + COLUMN_GAP, 0);
  const columns = header.map((title, n) => columnOf(title, rows.map((values) => values[n])));

  // Each part repeats the leading columns that name a row, or else a row number.
  const keys = [];
  while (columns.length > 1 && columns[0].isText && widthOf([...keys, columns[0]]) < PAGE_WIDTH - WIDEST_COLUMN - 6) {
    keys.push(columns.shift());
  }
  const names = new Set(rows.map((_, n) => JSON.stringify(keys.map(({ values }) => values[n]))));
  if (names.size < rows.length && widthOf([...keys, ...columns]) > PAGE_WIDTH) {
    keys.unshift(columnOf("#", rows.map((_, n) => n + 1)));
  }
  const parts = packed(columns, (part) => widthOf([...keys, ...part]) <= PAGE_WIDTH);
  return parts.flatMap((part) => {
    const shown = [...keys, ...part];
    const linesOf = (n) => Math.max(...shown.map(({ values, width }) => Math.ceil(size(values[n]) / width)), 1);
    const pages = packed([...rows.keys()], (page) => page.reduce((sum, n) => sum + linesOf(n), 0) <= PAGE_LINES);
    return pages.map((page) => tabular(shown, page));
  }).join("\n");
}

// The items in order, in as few groups as `fits` allows.
function packed(items, fits) {
  const groups = [[]];
  for (const item of items) {
    if (groups.at(-1).length && !fits([...groups.at(-1), item])) groups.push([]);
    groups.at(-1).push(item);
  }
  return groups;
}

function tabular(columns, rowNumbers) {
  const escaped = (text) =>
    text
      .replace(/[\s\p{Cc}]+/gu, " ")
      .replace(new RegExp(`\\S{${LONGEST_WORD}}(?=\\S{${LONGEST_WORD / 2}})`, "gu"), "$&\0")
      .replace(/./gu, (char) => LATEX[char] ?? char.replace(/[#$%&_{}]/, "\\$&"))
      .replace(/-(?=-)/g, "-{}")
      .replaceAll("\0", "\\allowbreak{}");
  const box = ({ width, isText }, text) =>
    `\\parbox[t]{${(0.5 * width).toFixed(1)}em}{\\ragged${isText ? "right" : "left"} ${escaped(text)}\\strut}`;
  // Braces keep LaTeX from reading a bracket at the start of a row as an optional argument.
  const field = (column, value) =>
    typeof value !== "string" ? (value ?? "") : column.wraps ? box(column, value) : `{${escaped(value)}}`;
  const line = (fields) => fields.join(" & ") + " \\\\";
  return [
    "\\begin{center}\\footnotesize\\setlength{\\tabcolsep}{3pt}",
    `\\begin{tabular}{${columns.map(({ isText }) => (isText ? "l" : "r")).join("")}}`,
    ...["\\hline", line(columns.map((column) => box(column, column.title))), "\\hline"],
    ...rowNumbers.map((n) => line(columns.map((column) => field(column, column.values[n])))),
    ...["\\hline", "\\end{tabular}", "\\end{center}", ""],
  ].join("\n");
}
