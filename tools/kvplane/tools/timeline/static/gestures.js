// Pointer gestures, in pixels from an element's left edge.

const CLICK_PIXELS = 4;

export const xIn = (element, event) => event.clientX - element.getBoundingClientRect().left;

/** A press is a drag once it has moved a little, and otherwise a click on what was pressed. */
export function onDrag(element, { move, drop, click }, isReady) {
  element.onpointerdown = (press) => {
    if (press.button || !isReady()) return;
    const [start, over] = [xIn(element, press), new AbortController()];
    const listen = (name, handle) => window.addEventListener(name, handle, { signal: over.signal });
    let [last, dragging] = [start, false];
    listen("pointermove", (event) => {
      const x = xIn(element, event);
      dragging ||= Math.abs(x - start) > CLICK_PIXELS;
      if (dragging) move(start, x, x - last);
      if (dragging) last = x;
    });
    listen("pointercancel", () => over.abort());
    listen("pointerup", () => {
      over.abort();
      if (dragging) drop?.(start, last);
      else click?.(start, press.target);
    });
  };
}

/** Show `words(event)` beside the pointer, unless it is empty. */
export function onHover(element, tip, words) {
  for (const name of ["pointerleave", "pointerdown", "wheel"]) {
    element.addEventListener(name, () => (tip.hidden = true), { passive: true });
  }
  element.onpointermove = (event) => {
    tip.textContent = event.buttons ? "" : words(event);
    tip.hidden = !tip.textContent;
    const { width, height } = tip.getBoundingClientRect();
    const below = event.clientY + 18;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - width - 4))}px`;
    tip.style.top = `${below + height < innerHeight ? below : event.clientY - height - 8}px`;
  };
}
