// The page's state and controls. Users' text reaches the page only through textContent and attributes.
import { getJson, postJson } from "./api.js";
import { describeItem, Grid } from "./grid.js";

const VIEWS = {
  next: ["Label next", "These labels would help most. Type a class name for the selected image, or press its digit."],
  check: ["Check sample", "Random images that only measure the accuracy. Label all of them in order, the hard ones too."],
  mistakes: ["Possible mistakes", "Labeled images that the other labels contradict."],
  unknown: ["Unknown", "Images like none of the classes, the least familiar first. Name a new class, or mark them as junk."],
  labeled: ["Labeled", "The last labeled first."],
  junk: ["Junk", "These take no part in the model."],
  all: ["All images", ""],
};
const NO_ANNOTATION = { label: "", is_check: false, is_junk: false };
const getElement = (id) => document.getElementById(id);
const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;
// With numbers for names, a digit has to mean that name, and not a position.
const hasDigitKeys = () => !summary.classes.some(({ name }) => /^\d/.test(name));
const grid = new Grid(getElement("grid"), renderSelection);
const undoStack = [];
let summary = { revision: -1, classes: [], counts: {} };
let current = { view: "next", name: "" };
let lastWrite = Promise.resolve(); // writes are sent in order, so that undo follows the label before it
let writeError = "";

function createButton(parts, onclick, isCurrent = false) {
  const button = Object.assign(document.createElement("button"), { onclick, ariaCurrent: isCurrent });
  for (const [tag, textContent] of Object.entries(parts)) {
    if (textContent !== "") button.append(Object.assign(document.createElement(tag), { textContent }));
  }
  return button;
}

// Replacing a button between mouse down and mouse up would lose the click.
function updateChildren(id, children) {
  const parent = getElement(id);
  if (parent.innerHTML !== children.map((child) => child.outerHTML).join("")) parent.replaceChildren(...children);
}

function renderSummary() {
  const { classes, counts, estimate, changes, progress } = summary;
  const createLink = (view, name, span, small) =>
    createButton({ span, small }, () => showView(view, name), current.view === view && current.name === name);
  updateChildren("views", Object.entries(VIEWS).map(([view, [title]]) => createLink(view, "", title, ["next", "check"].includes(view) ? "" : counts[view] ?? "")));
  updateChildren("classes", classes.map(({ name, labeled, count }) => createLink("class", name, name, `${labeled} + ${count}`)));
  updateChildren("names", classes.map(({ name }) => new Option("", name)));
  updateChildren("class-buttons", classes.map(({ name }, index) =>
    Object.assign(createButton({ kbd: index < 10 && hasDigitKeys() ? (index + 1) % 10 : "", span: name }, () => applyLabel(name)), { className: "plain" })));
  getElement("estimate").textContent = estimate
    ? `Accuracy ${formatPercent(estimate.accuracy)} (95% interval ${formatPercent(estimate.low)} to ${formatPercent(estimate.high)}), from ${estimate.count} check images.`
    : summary.has_model ? "Label 30 or more images of the check sample to measure the accuracy." : "Label images of two classes to get a model.";
  getElement("changes").textContent = changes
    ? `The last ${changes[0] === 1 ? "label" : `${changes[0]} labels`} changed ${changes[1]} of ${counts.all} predictions.` : "";
  getElement("file").textContent = `Labels are saved in ${summary.table ?? ""}`;
  getElement("error").textContent = summary.error || writeError;
  getElement("hint").textContent = progress && !counts.next && current.view === "next"
    ? "Suggestions appear when the images are embedded. All images can be labeled meanwhile." : VIEWS[current.view]?.[1] ?? "";
  const [text, bar] = getElement("progress").children;
  getElement("progress").hidden = !progress;
  text.textContent = progress?.total ? `${progress.title}: ${progress.done} of ${progress.total}` : `${progress?.title}…`;
  progress?.total ? (bar.value = progress.done / progress.total) : bar.removeAttribute("value");
  getElement("class-tools").hidden = current.view !== "class";
  getElement("undo").disabled = !undoStack.length;
  document.body.dataset.current = summary.is_current;
}

function renderSelection() {
  const items = [...grid.selection.values()];
  for (const id of ["apply", "junk", "zoom"]) getElement(id).disabled = !items.length;
  getElement("accept").disabled = !items.some((item) => item.guess);
  getElement("clear").disabled = !items.some(({ annotation }) => annotation.label || annotation.is_junk);
  getElement("apply").textContent = items.length > 1 ? `Label ${items.length}` : "Label";
  if (getElement("viewer").open) showViewer();
}

async function showView(view, name = "") {
  current = { view, name };
  const order = view === "class" ? getElement("class-order").value : "";
  renderSummary();
  grid.viewport.focus();
  await grid.showView({ view: order === "labeled" ? order : view, name, ...(order === "most" && { reversed: 1 }) });
}

function showViewer() {
  const item = grid.currentItem;
  if (!item) return getElement("viewer").close();
  getElement("full").src = `images/${item.index}/full`;
  getElement("full-caption").textContent = `${describeItem(item)} · ${item.path}`;
  getElement("map-figure").hidden = !item.guess;
  if (item.guess) getElement("map").src = `images/${item.index}/map?guess=${encodeURIComponent(item.guess)}`;
  if (!getElement("viewer").open) getElement("viewer").showModal();
}

function queueWrite(write) {
  lastWrite = lastWrite.then(write).then(() => (writeError = ""), (error) => (writeError = error.message)).then(async () => {
    renderSummary();
    await grid.reload().catch(() => {});
  });
  return lastWrite;
}

function annotateSelection(getAnnotation) {
  const edits = grid.takeSelection().map((item) => ({ index: item.index, before: item.annotation, after: getAnnotation(item) })).filter((edit) => edit.after);
  if (edits.length) queueWrite(async () => undoStack.push((await postJson("edits", { edits })).edits));
}

const createAnnotation = (item, label) => label && { label, is_check: current.view === "check" || item.annotation.is_check, is_junk: false };

function applyLabel(label) {
  annotateSelection((item) => createAnnotation(item, label));
  grid.viewport.focus();
}

const commands = { // by the id of their button
  accept: () => annotateSelection((item) => !item.annotation.is_check && createAnnotation(item, item.guess)),
  junk: () => annotateSelection(() => ({ ...NO_ANNOTATION, is_junk: true })),
  clear: () => annotateSelection(() => NO_ANNOTATION),
  zoom: () => (getElement("viewer").open ? getElement("viewer").close() : showViewer()),
  undo: () => queueWrite(async () => {
    const edits = undoStack.pop()?.map(({ index, before, after }) => ({ index, before: after, after: before }));
    if (!edits) return;
    await postJson("edits", { edits });
    getElement("status").textContent = `Undid ${edits.length === 1 ? "one label" : `${edits.length} labels`}.`;
    setTimeout(() => (getElement("status").textContent = ""), 3000);
  }),
  multiple() {
    const button = getElement("multiple");
    button.ariaPressed = button.ariaPressed !== "true";
    button.className = button.ariaPressed === "true" ? "" : "plain";
  },
  rename() {
    const old_name = current.name, new_name = prompt("New name. The name of another class merges the two.", old_name);
    if (new_name) queueWrite(async () => {
      const { edits } = await postJson("rename", { old_name, new_name });
      undoStack.push(edits);
      await showView("class", edits[0].after.label);
    });
  },
  "open-finish": () => getElement("finish").showModal(),
};
for (const [id, command] of Object.entries(commands)) getElement(id).onclick = () => (grid.viewport.focus(), command());

getElement("label-form").onsubmit = (event) => {
  event.preventDefault();
  const input = getElement("class-name");
  if (!input.value.trim() || !grid.selection.size) return;
  applyLabel(input.value);
  input.value = "";
};
getElement("class-order").onchange = () => showView("class", current.name);
grid.viewport.ondblclick = (event) => event.target.closest("figure") && showViewer();
grid.viewport.onclick = (event) => {
  const tile = event.target.closest("figure"), isToggle = event.ctrlKey || event.metaKey || getElement("multiple").ariaPressed === "true";
  if (tile) grid.selectPosition(Number(tile.dataset.position), { isRange: event.shiftKey, isToggle });
};
const actionButtons = document.querySelectorAll("[data-action]");
for (const button of actionButtons) {
  button.onclick = async () => {
    const status = getElement("action-status");
    status.textContent = "Working…";
    actionButtons.forEach((each) => (each.disabled = true));
    await lastWrite;
    status.textContent = (await postJson("action", { name: button.dataset.action }).catch((error) => error)).message;
    actionButtons.forEach((each) => (each.disabled = false));
  };
}

document.onkeydown = (event) => {
  const { key, target } = event, hasModifier = event.ctrlKey || event.metaKey;
  if (key === "Escape" && target.matches("input")) grid.viewport.focus();
  if (target.matches("input, select") || getElement("finish").open || event.altKey) return;
  if (["Enter", " "].includes(key) && target.matches("button") && !getElement("viewer").open) return;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -grid.columnCount, ArrowDown: grid.columnCount }[key];
  const command = hasModifier ? key === "z" && commands.undo : { Enter: commands.accept, Delete: commands.junk, " ": commands.zoom }[key];
  const digitClass = /^\d$/.test(key) && !hasModifier && hasDigitKeys() && summary.classes[(Number(key) + 9) % 10];
  if (step) grid.selectPosition(grid.cursor + step, { isRange: event.shiftKey });
  else if (command || digitClass) event.repeat || (command ? command() : applyLabel(digitClass.name));
  else return key.length === 1 && !hasModifier ? getElement("class-name").focus() : undefined;
  event.preventDefault();
};

await showView("next");
for (;;) {
  try {
    const { revision } = summary;
    summary = await getJson("summary", { revision });
    if (summary.revision !== revision) await grid.reload();
  } catch (error) {
    summary = { ...summary, error: error.message, progress: null };
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
  renderSummary();
}
