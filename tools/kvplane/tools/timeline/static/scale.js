// The one time axis that the charts and the lanes share.

import { svg } from "./dom.js";
import { moment } from "./words.js";

const RIGHT_MARGIN = 14;
const TICK_PIXELS = 95;
const [SECOND, MINUTE, HOUR, DAY] = [1e3, 60e3, 3600e3, 86400e3];
const STEPS = [
  ...[1, 2, 5, 10, 20, 50, 100, 200, 500],
  ...[SECOND, MINUTE].flatMap((unit) => [1, 2, 5, 10, 15, 30].map((count) => count * unit)),
  ...[1, 2, 3, 6, 12].map((count) => count * HOUR),
  ...[1, 2, 7, 14, 30, 90, 365].map((count) => count * DAY),
];

export class Scale {
  constructor(from, to, left, width) {
    Object.assign(this, { from, to, left, right: width - RIGHT_MARGIN });
    this.perMs = (this.right - this.left) / (to - from);
  }

  /** It stays on the plot, so nothing is drawn over the names. */
  x(ms) {
    return Math.max(this.left, Math.min(this.right, this.left + (ms - this.from) * this.perMs));
  }

  ms(x) {
    return this.from + (Math.max(this.left, Math.min(this.right, x)) - this.left) / this.perMs;
  }

  ticks() {
    const step = STEPS.find((ms) => ms * this.perMs >= TICK_PIXELS) ?? STEPS.at(-1);
    const shown = step >= DAY ? [0, 10] : step >= HOUR ? [5, 16] : [11, step < SECOND ? 23 : 19];
    const ticks = [];
    for (let ms = Math.ceil(this.from / step) * step; ms <= this.to; ms += step) {
      ticks.push({ x: this.x(ms), label: moment(ms).slice(...shown) });
    }
    return ticks;
  }

  grid(y1, y2) {
    return this.ticks().map(({ x }) => svg("line", { class: "grid", x1: x, x2: x, y1, y2 }));
  }
}
