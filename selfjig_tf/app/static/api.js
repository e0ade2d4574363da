// Requests to the app. URLs are relative, so each carries the token in the page's path.

async function parseResponse(pending) {
  const response = await pending.catch(() => {
    throw new Error("The app does not answer. Saved labels are in the CSV file; start `selfjig label` again.");
  });
  if (response.status === 403) throw new Error("This page is from an earlier run. Open the URL that was printed last.");
  const content = await response.json();
  if (!response.ok) throw new Error(content.error);
  return content;
}

export const getJson = (path, parameters) => parseResponse(fetch(`${path}?${new URLSearchParams(parameters)}`));

export const postJson = (path, body) =>
  parseResponse(fetch(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) }));
