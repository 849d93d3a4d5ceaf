// Calls to the API, and how their failures are shown.

export const ROOT = document.documentElement.dataset.root;
export const UNREACHABLE = "The server does not answer.";
export const notice = document.querySelector("#notice");

export function tell(message) {
  notice.textContent = message;
  notice.hidden = !message;
}

// XMLHttpRequest, because fetch reports no progress of an upload. A failure has the server's `problem`, if it sent one.
export function call(method, path, body, bar) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, path);
    request.responseType = "json";
    request.setRequestHeader("X-Flatness-Page", "1");
    if (bar) request.upload.onprogress = (event) => (bar.value = event.loaded / event.total);
    request.onloadend = () => {
      const { status, response: problem } = request;
      if (status >= 200 && status < 300) return resolve(request.response);
      const other = status === 413 ? "The file is larger than the proxy before the server takes." : UNREACHABLE;
      reject(Object.assign(new Error(problem?.detail ?? other), { problem }));
    };
    request.send(body instanceof File || !body ? body : JSON.stringify(body));
  });
}
