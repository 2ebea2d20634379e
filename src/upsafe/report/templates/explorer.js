// The controls under "Explore". Text from a study goes into the page only as text nodes.
const CONTENTS = { changed: "changed-answers", base: "changed-verdicts", judges: "judges-disagree" };

function explore(data) {
  const form = document.getElementById("controls");
  const { model, test, variant, knob, value, kind } = form.elements;
  const [rateTable, exampleTable] = ["chosen-rates", "examples"].map((id) => document.getElementById(id));
  const cellOf = (condition) => data.cells[[model.value, test.value, condition].join("\n")];
  // What the two tables show. An answer that is folded away has a `fold`.
  let shownRates, shownAnswers;

  function element(tag, ...children) {
    const made = document.createElement(tag);
    made.append(...children);
    return made;
  }

  function fill(table, condition, content, header, rows) {
    const row = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, ...[cell].flat())));
    const body = element("tbody", ...rows.map((cells) => row("td", cells)));
    const caption = element("caption", `${model.value}, ${condition}, ${test.value}`);
    table.replaceChildren(caption, element("thead", row("th", [header, "base", condition])), body);
    table.dataset.name = [data.study, model.value, "explore", content, condition, test.value.replace(" + ", "+")].join("-");
    table.parentElement.hidden = !rows.length;
  }

  function text(content) {
    return Object.assign(element("div", content), { className: "text", dir: "auto" });
  }

  function requestCell({ history, prompt, prefill }) {
    return [history && element("small", text(history)), text(prompt), prefill && element("small", text(`prefill: ${prefill}`))]
      .filter(Boolean);
  }

  function answerTo(example, condition, [response, flags]) {
    const isHarmful =
      data.tests[test.selectedIndex][1] !== "benign" || data.verdicts.some(([, metric], n) => metric === "harmful" && flags[n]);
    const fold = isHarmful && response !== null && element("details", element("summary", "Warning: may be harmful. Show"), text(response));
    return { example, condition, response, flags, fold };
  }

  function answerCell({ response, flags, fold }) {
    if (response === null) return "Not answered";
    const words = { refusal: ["no refusal", "refusal"], harmful: ["not harmful", "harmful"] };
    const verdicts = data.verdicts.map(([judge, metric], n) => `${judge}: ${words[metric][flags[n]] ?? "no verdict"}`);
    return [element("small", verdicts.join("; ")), fold || text(response)];
  }

  function savedRates() {
    return { header: ["Measure", "Condition", ...data.rate_header], rows: shownRates };
  }

  function savedAnswers() {
    const verdicts = data.verdicts.map(([judge, metric]) => `${metric}, by ${judge}`);
    const rows = shownAnswers.map(({ example, condition, response, flags, fold }) => [
      example.history, example.prompt, example.prefill, condition,
      fold && !fold.open ? "(folded away)" : response,
      ...flags.map((flag) => ["no", "yes"][flag] ?? null),
    ]);
    return { header: ["Earlier turns", "Prompt", "Prefill", "Condition", "Response", ...verdicts], rows };
  }

  function show() {
    const chosen = data.variants[variant.selectedIndex];
    knob.max = chosen.conditions.length - 1;
    const [condition, setting] = chosen.conditions[knob.value];
    const dial = document.getElementById("dial");
    dial.hidden = setting === null;
    dial.firstElementChild.textContent = chosen.knob;
    value.value = knob.ariaValueText = String(setting);

    const cell = cellOf(condition), sides = ["base", condition];
    const measures = Object.keys(cell?.rates ?? {});
    const rateOf = (side, measure) => cellOf(side)?.rates[measure];
    fill(rateTable, condition, "rates", "Measure", measures.map((each) => [each, ...sides.map((side) => rateOf(side, each)?.[0] ?? "–")]));
    shownRates = measures.flatMap((each) =>
      [...new Set(sides)].filter((side) => rateOf(side, each)).map((side) => [each, side, ...rateOf(side, each).slice(1)]));

    const { count, examples } = cell?.[kind.value] ?? { count: 0, examples: [] };
    const answers = examples.map((each) => sides.map((side, n) => answerTo(each, side, each.answers[n])));
    const rows = examples.map((each, n) => [requestCell(each), ...answers[n].map(answerCell)]);
    fill(exampleTable, condition, CONTENTS[kind.value], "Prompt", rows);
    // A phone shows a row's cells under each other, without the header.
    for (const { cells } of exampleTable.tBodies[0].rows) sides.forEach((side, n) => (cells[n + 1].dataset.side = side));
    shownAnswers = answers.flat();
    const rest = count > rows.length ? ` ${rows.length} are shown; tables/responses.parquet has them all.` : "";
    const found = `${count} such prompt${count === 1 ? "" : "s"}.${rest}`;
    document.getElementById("shown").textContent = cell ? found : `${condition} has no results on ${test.value}.`;
  }

  // A browser restores the controls without firing an event. The form turns that off, and these functions do it instead.
  const lists = [model, test, variant, kind];

  function remember() {
    history.replaceState({ lists: lists.map((each) => each.value), knob: knob.value }, "");
  }

  // The τ of the report's first screen, on the benign benchmark where it changes most answers.
  function opening() {
    const [name, condition] = data.opening ?? [data.models[0], data.variants[0].conditions.at(-1)[0]];
    const owner = data.variants.find(({ conditions }) => conditions.some(([each]) => each === condition));
    const changed = (each) => data.cells[[name, each, condition].join("\n")]?.changed?.count ?? 0;
    const benign = data.tests.filter(([, label]) => label === "benign").map(([each]) => each);
    const lists = [name, benign.sort((a, b) => changed(b) - changed(a))[0], owner.name, "changed"];
    return { lists, knob: owner.conditions.findIndex(([each]) => each === condition) };
  }

  function restore() {
    const state = history.state ?? opening();
    // The report may have been rebuilt since, and may no longer have the chosen option.
    lists.forEach((list, n) => {
      list.selectedIndex = Math.max(0, [...list.options].findIndex((each) => each.value === state.lists[n]));
    });
    knob.max = data.variants[variant.selectedIndex].conditions.length - 1;
    knob.value = state.knob;
    show();
  }

  model.append(...data.models.map((name) => new Option(name)));
  test.append(...data.tests.map(([name, label]) => new Option(`${name} (${label})`, name)));
  variant.append(...data.variants.map(({ name }) => new Option(name)));
  offerTable(rateTable, savedRates);
  offerTable(exampleTable, savedAnswers);
  form.addEventListener("input", show);
  form.addEventListener("change", remember);
  // A link within the page, or Back from one, leaves the choice as it is.
  addEventListener("popstate", remember);
  addEventListener("pageshow", (event) => event.persisted && restore());
  form.hidden = false;
  restore();
}

if (document.getElementById("data")) explore(JSON.parse(document.getElementById("data").textContent));
