// A grid of any length, with elements only for the rows near the viewport, and its selection.
import { getJson } from "./api.js";

const PAGE_SIZE = 120, MAX_SELECTION = 6000, CAPTION_HEIGHT = 22, SPARE_ROWS = 2, IMAGE_DELAY_MS = 60;

export function describeItem({ annotation, guess, confidence, name }) {
  if (annotation.is_junk) return "junk";
  if (annotation.label) {
    return `✓ ${annotation.label}${annotation.is_check ? " (check)" : ""}${guess && guess !== annotation.label ? ` (${guess}?)` : ""}`;
  }
  return guess ? `${guess}? ${Math.round(100 * confidence)}%` : name;
}

export class Grid {
  selection = new Map(); // image index -> the item as the user last saw it
  cursor = 0;
  total = 0;
  #query = {};
  #pinned = {}; // the selected image, which a refit must not replace under the user's keys
  #pages = new Map(); // page number -> promise of its items
  #items = new Map(); // position -> item
  #tiles = new Map(); // image index -> element
  #anchor = 0;

  constructor(viewport, onSelect) {
    Object.assign(this, { viewport, onSelect, container: viewport.firstElementChild });
    viewport.addEventListener("scroll", () => this.#render(), { passive: true });
    new ResizeObserver(() => this.#render()).observe(viewport);
  }

  get columnCount() {
    return Math.max(3, Math.floor(this.viewport.clientWidth / 170));
  }

  get currentItem() {
    return this.selection.size === 1 ? [...this.selection.values()][0] : this.#items.get(this.cursor);
  }

  async showView(query) {
    this.#query = query;
    this.viewport.scrollTop = this.cursor = 0;
    this.selection.clear();
    await this.reload();
  }

  // Keeps the selected images that are still shown, or all of a multiple selection. Else it selects the one at the cursor.
  async reload() {
    const pages = (this.#pages = new Map());
    this.#pinned = this.selection.size === 1 ? { pinned: this.currentItem.index, position: this.cursor } : {};
    const [first, last] = this.#findVisibleRange();
    const numbers = [...new Set([first, Math.max(first, last - 1), this.cursor].map((position) => Math.floor(position / PAGE_SIZE)))];
    const results = await Promise.all(numbers.map((number) => this.#fetchPage(number)));
    if (pages !== this.#pages) return;
    this.#items.clear();
    numbers.forEach((number, order) => this.#storePage(number, results[order]));
    const shown = [...this.#items].filter(([, item]) => this.selection.has(item.index));
    if (this.selection.size === 1 && shown.length) this.cursor = shown[0][0];
    else if (this.selection.size <= 1) this.selection.clear();
    for (const [, item] of shown) this.selection.set(item.index, item);
    this.cursor = Math.max(0, Math.min(this.cursor, this.total - 1));
    const item = this.#items.get(this.cursor);
    if (!this.selection.size && item) this.selection.set(item.index, item);
    this.#render();
    this.onSelect();
  }

  // Returns the selection, and selects the next image at once, so that a quick second key reaches that one.
  takeSelection() {
    const items = [...this.selection.values()];
    let position = this.cursor;
    while (this.selection.has(this.#items.get(position)?.index)) position++;
    this.selection.clear();
    const next = this.#items.get(position);
    if (next) this.selection.set(next.index, next), (this.cursor = this.#anchor = position);
    this.#render();
    return items;
  }

  async selectPosition(position, { isRange = false, isToggle = false } = {}) {
    if (!this.total) return;
    this.cursor = Math.max(0, Math.min(position, this.total - 1));
    if (!isRange) this.#anchor = this.cursor;
    const first = Math.min(this.#anchor, this.cursor);
    const last = Math.min(Math.max(this.#anchor, this.cursor), first + MAX_SELECTION - 1);
    for (let each = first; each <= last; each++) if (!this.#items.has(each)) await this.#loadPosition(each);
    if (!isToggle) this.selection.clear();
    for (let each = first; each <= last; each++) {
      const item = this.#items.get(each);
      if (item && !(isToggle && !isRange && this.selection.delete(item.index))) this.selection.set(item.index, item);
    }
    const { viewport } = this, top = Math.floor(this.cursor / this.columnCount) * this.#rowHeight;
    viewport.scrollTop = Math.min(top, Math.max(viewport.scrollTop, top + this.#rowHeight - viewport.clientHeight));
    this.#render();
    this.onSelect();
  }

  get #rowHeight() {
    return this.viewport.clientWidth / this.columnCount + CAPTION_HEIGHT;
  }

  #findVisibleRange() {
    const { scrollTop, clientHeight } = this.viewport;
    const firstRow = Math.max(0, Math.floor(scrollTop / this.#rowHeight) - SPARE_ROWS);
    return [firstRow, Math.ceil((scrollTop + clientHeight) / this.#rowHeight) + SPARE_ROWS].map((row) => row * this.columnCount);
  }

  #fetchPage(number) {
    if (!this.#pages.has(number)) {
      this.#pages.set(number, getJson("items", { ...this.#query, ...this.#pinned, offset: number * PAGE_SIZE, limit: PAGE_SIZE }));
    }
    return this.#pages.get(number);
  }

  #storePage(number, { total, items }) {
    this.total = total;
    items.forEach((item, offset) => this.#items.set(number * PAGE_SIZE + offset, item));
  }

  async #loadPosition(position) {
    const pages = this.#pages, number = Math.floor(position / PAGE_SIZE), page = await this.#fetchPage(number);
    if (pages === this.#pages) this.#storePage(number, page);
  }

  #render() {
    const { columnCount } = this, rowHeight = this.#rowHeight, width = rowHeight - CAPTION_HEIGHT;
    const [first, last] = this.#findVisibleRange(), unused = new Map(this.#tiles);
    this.container.style.height = `${Math.ceil(this.total / columnCount) * rowHeight}px`;
    for (let position = first; position < Math.min(last, this.total); position++) {
      const item = this.#items.get(position);
      if (!item) {
        if (!this.#pages.has(Math.floor(position / PAGE_SIZE))) this.#loadPosition(position).then(() => this.#render(), () => {});
        continue;
      }
      const tile = this.#tiles.get(item.index) ?? this.#createTile(item);
      unused.delete(item.index);
      tile.dataset.position = position;
      tile.style.cssText = `width: ${width}px; left: ${(position % columnCount) * width}px; top: ${Math.floor(position / columnCount) * rowHeight}px`;
      tile.ariaSelected = this.selection.has(item.index);
      tile.lastChild.textContent = describeItem(item);
      tile.lastChild.className = item.annotation.label ? "labeled" : "";
    }
    for (const [index, tile] of unused) {
      tile.firstChild.removeAttribute("src");
      tile.remove();
      this.#tiles.delete(index);
    }
  }

  #createTile(item) {
    const [tile, image, caption] = ["figure", "img", "figcaption"].map((tag) => document.createElement(tag));
    Object.assign(tile, { title: item.path, role: "option" });
    Object.assign(image, { alt: "", draggable: false, decoding: "async" });
    // A tile that scrolls past within the delay requests nothing.
    setTimeout(() => tile.isConnected && (image.src = `images/${item.index}/thumbnail`), IMAGE_DELAY_MS);
    tile.append(image, caption);
    this.#tiles.set(item.index, this.container.appendChild(tile));
    return tile;
  }
}
