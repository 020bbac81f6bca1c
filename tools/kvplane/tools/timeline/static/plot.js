// The charts and the lanes as one picture: drawing it, scrolling it, and the pointer's part in it.

import { rankOf } from "./address.js";
import { brush, drawAxis, drawLoad, drawOutline, loadAt } from "./charts.js";
import { columnsFor } from "./columns.js";
import { byId, html } from "./dom.js";
import { onDrag, onHover, xIn } from "./gestures.js";
import { drawLanes, ROW, tipFor } from "./lanes.js";
import { bounded } from "./range.js";
import { Scale } from "./scale.js";
import { LEGEND } from "./words.js";

const scroller = byId("scroller");

export class Plot {
  #state = { view: null, range: null, whole: null, outline: null, nodes: 0, holders: [] };
  #seen = null; // the last window that came, which is drawn until the next does
  #columns = null;
  #wanted = null; // where to scroll when the next window comes: "selected", or so many pixels
  #isAtEnd = true; // as it was last scrolled, whatever has been resized since
  #lastTop = 0;

  constructor(actions) {
    const key = ([kind, name]) => html("li", {}, html("span", { class: `swatch ${kind}` }), name);
    byId("legend").append(...Object.entries(LEGEND).map(key));
    // The event of our own scrolling comes later, when the lanes may have less room.
    scroller.onscroll = () => scroller.scrollTop === this.#lastTop || this.#onScroll();
    new ResizeObserver(() => this.#layOut()).observe(scroller);
    this.#wireCharts(actions);
    this.#wireLanes(actions);
    this.#wireWheel(actions);
  }

  get top() {
    return scroller.scrollTop;
  }

  update(changes) {
    Object.assign(this.#state, changes);
    this.#draw();
  }

  reveal() {
    this.#wanted = "selected";
  }

  scrollTo(top) {
    this.#wanted = top;
  }

  setSeen(seen) {
    const { view } = this.#state;
    const keepsUp = view.follow && this.#isAtEnd && !view.id;
    const kept = keepsUp ? Infinity : this.#keptPlace(seen.lanes);
    this.#seen = seen;
    this.#layOut();
    const top = this.#wanted === "selected" ? this.#placeOfSelected(kept) : (this.#wanted ?? kept);
    scroller.scrollTop = Math.min(top, scroller.scrollHeight);
    this.#wanted = null;
    this.#onScroll();
  }

  #onScroll() {
    this.#lastTop = scroller.scrollTop;
    this.#isAtEnd = scroller.scrollTop + scroller.clientHeight > scroller.scrollHeight - ROW;
    this.#drawLanes();
  }

  /** Lanes have come and gone, but those in sight should stay put. */
  #keptPlace(lanes) {
    const top = scroller.scrollTop;
    const before = this.#seen?.lanes ?? [];
    const selected = ({ id }) => id === this.#state.view.id;
    const offset = before.findIndex(selected) * ROW - top;
    if (offset >= 0 && offset < scroller.clientHeight && lanes.some(selected)) {
      return lanes.findIndex(selected) * ROW - offset;
    }
    const topmost = before[Math.floor(top / ROW)];
    if (!top || !topmost) return 0;
    // By id if it is still there, since the lanes of a burst have one start.
    const same = lanes.findIndex(({ id }) => id === topmost.id);
    const place = same < 0 ? lanes.findIndex(({ start }) => start >= topmost.start) : same;
    return place * ROW + (top % ROW);
  }

  #placeOfSelected(top) {
    const place = this.#seen.lanes.findIndex(({ id }) => id === this.#state.view.id) * ROW;
    const start = Math.max(0, Math.min(top, scroller.scrollHeight - scroller.clientHeight));
    const inSight = place >= start && place + 2 * ROW <= start + scroller.clientHeight;
    return place < 0 || inSight ? top : place - scroller.clientHeight / 3;
  }

  #scale({ from, to } = this.#state.range) {
    return new Scale(from, to, this.#columns.width, scroller.clientWidth);
  }

  #layOut() {
    if (!this.#seen) return;
    const { view, nodes } = this.#state;
    const options = { room: scroller.clientWidth, rank: rankOf(view), withNode: nodes > 1 };
    this.#columns = columnsFor(this.#seen.lanes, options);
    this.#draw();
  }

  #draw() {
    if (!this.#seen) return;
    const { view, range, whole, outline } = this.#state;
    drawOutline(byId("outline"), outline, this.#scale(whole), range, view);
    drawLoad(byId("load"), this.#seen, this.#scale());
    drawAxis(byId("axis"), this.#columns, this.#scale());
    const height = Math.max(scroller.clientHeight, this.#seen.lanes.length * ROW + 8);
    byId("extent").style.height = `${height}px`;
    this.#drawLanes();
  }

  #drawLanes() {
    if (!this.#seen) return;
    drawLanes(byId("lanes"), this.#seen.lanes, this.#scale(), {
      columns: this.#columns,
      top: scroller.scrollTop,
      height: scroller.clientHeight,
      selected: this.#state.view.id,
      holders: this.#state.holders,
    });
  }

  #wireCharts(actions) {
    const wire = (element, scale, click) => {
      const between = (...xs) => xs.map((x) => scale().ms(x)).sort((a, b) => a - b);
      const move = (start, x) => {
        this.#draw();
        element.append(brush(scale(), ...between(start, x), element.clientHeight));
      };
      const drop = (start, x) => actions.show(bounded(...between(start, x)));
      onDrag(element, { move, drop, click }, () => this.#seen);
    };
    const wholeScale = () => this.#scale(this.#state.whole);
    const middle = () => (this.#state.range.from + this.#state.range.to) / 2;
    const chooseNode = (x, target) => {
      const { node } = target.dataset;
      if (node) actions.change({ node: node === this.#state.view.node ? "" : node });
    };
    wire(byId("outline"), wholeScale, (x) => actions.pan(wholeScale().ms(x) - middle()));
    wire(byId("load"), () => this.#scale(), chooseNode);
    wire(byId("axis"), () => this.#scale());
    const hint = "Red: evicted, turned away or failed. Drag to choose a range.";
    onHover(byId("outline"), byId("tip"), () => hint);
    onHover(byId("load"), byId("tip"), (event) => {
      const { node } = event.target.dataset;
      if (node) return `${node}\nClick to filter by this node, or to see all again.`;
      return this.#seen ? loadAt(this.#seen, this.#scale().ms(xIn(scroller, event))) : "";
    });
  }

  #wireLanes(actions) {
    const lanes = byId("lanes");
    const laneOf = (target) =>
      this.#seen?.lanes.find(({ id }) => id === target.closest(".lane")?.dataset.id);
    const move = (start, x, moved) => actions.pan(-moved / this.#scale().perMs);
    const click = (x, target) => actions.change({ id: laneOf(target)?.id ?? "" });
    onDrag(lanes, { move, click }, () => this.#seen);
    onHover(lanes, byId("tip"), ({ target }) => {
      const lane = laneOf(target);
      return lane ? tipFor(lane, lane.stretches[target.dataset.index]) : "";
    });
  }

  /** Over something that scrolls, the wheel zooms only with Ctrl. */
  #wireWheel(actions) {
    const onWheel = (event) => {
      if (!this.#seen) return;
      const scale = this.#scale();
      const area = event.currentTarget;
      const scrolls = area === scroller || area.scrollHeight > area.clientHeight;
      if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) actions.pan(event.deltaX / scale.perMs);
      else if (scrolls && !event.ctrlKey && !event.metaKey) return;
      else actions.zoom(1.003 ** event.deltaY, scale.ms(xIn(scroller, event)), "zoom");
      event.preventDefault();
    };
    for (const area of [scroller, byId("outline"), byId("nodes"), byId("axis")]) {
      area.addEventListener("wheel", onWheel, { passive: false });
    }
  }
}
