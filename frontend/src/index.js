/** What TensorBoard imports. It is small, so that the runs are asked for while the rest of the code loads. */

import { Api, fetchAnswer } from "./api.js";
import { h } from "./dom.js";
import { tensorBoardHost } from "./host.js";

export async function render() {
  document.documentElement.lang = "en";
  document.title = "NaN";
  const [api, host] = [new Api(fetchAnswer), tensorBoardHost()];
  api.askAhead();
  const styled = new Promise((done) => {
    document.head.append(h("link", { rel: "stylesheet", href: "static/style.css", onload: done, onerror: done }));
  });
  const [{ start }] = await Promise.all([import("./start.js"), styled]);
  start(api, host);
}
