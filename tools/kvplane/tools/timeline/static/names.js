// Names cut to fit a column, so that no two look alike.

const HEADS = [12, 8, 4]; // letters kept of a start that several names share, if there is room
const LONGEST_WORD = 10;

const pen = document.createElement("canvas").getContext("2d");

export function widthOf(words, font) {
  if (pen.font !== font) pen.font = font;
  return pen.measureText(words).width;
}

/** A label for each name, at most `width` pixels wide. */
export function labelsFor(names, font, width) {
  const fits = (words) => widthOf(words, font) <= width;
  const cut = (words, end = "") => withoutMiddle(words, (kept) => fits(kept + end));
  function apart(alike) {
    const tries = HEADS.map((head) => differences(alike, head));
    return tries.find((labels) => labels.every(fits)) ?? tries.at(-1).map((label) => cut(label));
  }
  const first = Map.groupBy(new Set(names), (name) => cut(name));
  const second = [...first].flatMap(([label, alike]) => {
    const labels = alike.length > 1 ? apart(alike) : [label];
    return alike.map((name, index) => [name, labels[index]]);
  });
  const third = [...Map.groupBy(second, ([, label]) => label).values()].flatMap((alike) => {
    const numbered = ([name], index) => [name, `${cut(name, ` #${index + 1}`)} #${index + 1}`];
    return alike.length > 1 ? alike.toSorted().map(numbered) : alike;
  });
  return new Map(third);
}

function withoutMiddle(words, fits) {
  if (fits(words)) return words;
  const letters = [...words];
  for (let kept = Math.min(letters.length - 1, 60); kept > 1; kept -= 1) {
    const head = letters.slice(0, Math.floor(kept / 2)).join("");
    const tail = letters.slice(-Math.ceil(kept / 2)).join("");
    if (fits(`${head}…${tail}`)) return `${head}…${tail}`;
  }
  return "…";
}

/** Each name without the start and the end that all of them have. */
function differences(names, kept) {
  const spelled = names.map((name) => [...name]);
  const start = sharedStart(spelled);
  const end = sharedStart(spelled.map((letters) => letters.slice(start).reverse()));
  return spelled.map((letters) => {
    const head = letters.slice(0, Math.min(start, kept)).join("") + (start > kept ? "…" : "");
    return head + letters.slice(start, letters.length - end).join("") + (end ? "…" : "");
  });
}

/** How many letters all begin with, less those of the word in which they part. */
function sharedStart([first, ...others]) {
  const differs = first.findIndex((letter, at) => others.some((other) => other[at] !== letter));
  const shared = differs < 0 ? first.length : differs;
  const wordStart =
    first.slice(0, shared).findLastIndex((letter) => /[^\p{L}\d]/u.test(letter)) + 1;
  return shared - wordStart <= LONGEST_WORD ? wordStart : shared - 2;
}
