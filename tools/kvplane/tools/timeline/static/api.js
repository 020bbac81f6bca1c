// Calls to the server. A later call to a route cancels the one before.

const pending = new Map();

export const cancel = (route) => pending.get(route)?.abort();

export async function get(route, parameters) {
  cancel(route);
  const { signal } = pending.set(route, new AbortController()).get(route);
  const url = `api/${route}?${new URLSearchParams(parameters)}`;
  const response = await fetch(url, { signal }).catch((error) => {
    throw signal.aborted ? error : new Error("kvplane ui does not answer. Start it again.");
  });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  return body;
}
