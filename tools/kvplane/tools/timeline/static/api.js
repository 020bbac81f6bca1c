// Calls to the server.

const REST = 10; // a route that reads much may take a tenth of the server's time

/** One route. A call with other parameters cancels the one before. */
export class Route {
  #name;
  #last = {};

  constructor(name) {
    this.#name = name;
  }

  /** The same parameters get the same answer again, unless it must be `fresh`. */
  get(parameters = {}, fresh = false) {
    const given = Object.entries(parameters).filter(([, value]) => value !== "");
    const url = `api/${this.#name}?${new URLSearchParams(given)}`;
    if (url === this.#last.url && !fresh) return this.#last.answer;
    this.#last.control?.abort();
    const call = { url, control: new AbortController(), restsUntil: Infinity };
    const began = performance.now();
    call.answer = fetchJson(url, call.control.signal)
      .catch((error) => {
        call.url = "";
        throw error;
      })
      .finally(() => (call.restsUntil = began + (performance.now() - began) * REST));
    this.#last = call;
    return call.answer;
  }

  get isRested() {
    return performance.now() > (this.#last.restsUntil ?? 0);
  }
}

async function fetchJson(url, signal) {
  const response = await fetch(url, { signal }).catch((error) => {
    throw signal.aborted ? error : new Error("kvplane ui does not answer. Start it again.");
  });
  if (response.headers.get("Content-Type")?.startsWith("application/json")) {
    const body = await response.json();
    if (response.ok) return body;
    throw new Error(body.error);
  }
  throw new Error(`kvplane ui answered with status ${response.status}. See its log.`);
}
