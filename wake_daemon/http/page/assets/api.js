// The HTTP client, and the state that all views share.
// The token is in sessionStorage, because a cookie would be sent to every port of the host.

const DEFAULT_TIMEOUT_MS = 30e3;

export const state = { session: null, overview: null };
export const canReadMail = () => state.session?.role === "console";

// The daemon answered with an error. Any other exception of a request means that it did not answer.
export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// Return `path` with the `query` arguments that have a value.
export function appendQuery(path, query = {}) {
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return parameters.size ? `${path}?${parameters}` : path;
}

export async function sendRequest(method, path, options = {}) {
  const { body, token = sessionStorage.token, timeoutMs = DEFAULT_TIMEOUT_MS } = options;
  const response = await fetch(path, {
    method,
    headers: { Authorization: `Bearer ${token}` },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(timeoutMs),
  });
  if (response.status === 401 && token === sessionStorage.token) delete sessionStorage.token;
  const result = await response.json();
  if (!response.ok) throw new ApiError(result.error, response.status);
  return result;
}

export const getJson = (path, query) => sendRequest("GET", appendQuery(`v1/${path}`, query));
export const postJson = (path, body) => sendRequest("POST", `v1/${path}`, { body });
