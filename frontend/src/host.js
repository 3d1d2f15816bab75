/** What surrounds the page. TensorBoard documents none of this, so each use has a fallback and a browser test. */

/**
 * @typedef {object} Host
 * @property {boolean} live Whether asking again can bring news.
 * @property {(react: (dark: boolean) => void) => void} followTheme
 * @property {(react: () => void) => void} followReload
 * @property {(react: (on: boolean) => void) => void} followAutoReload Never called where that is not known.
 * @property {(react: (fields: URLSearchParams) => void) => void} followUrl
 * @property {(fields: URLSearchParams) => void} writeUrl
 */

// TensorBoard keeps `#nan&p.nan.key=value` through reloads and changes of tab.
const PREFIX = "p.nan.";
const SETTINGS = "_tb_global_settings";

/** @returns {Host} */
export function tensorBoardHost() {
  if (!window.frameElement) return { ...standaloneHost(), live: true };
  const frame = window.frameElement;
  borrowFonts();
  return {
    live: true,
    followTheme(react) {
      const { body } = parent.document;
      const report = () => react(body.classList.contains("dark-mode"));
      new MutationObserver(report).observe(body, { attributeFilter: ["class"] });
      report();
    },
    followReload(react) {
      Object.assign(frame, { reload: react });
    },
    followAutoReload(react) {
      const report = () => {
        try {
          react(JSON.parse(localStorage.getItem(SETTINGS) ?? "{}").autoReload === true);
        } catch {
          // The browser may forbid the storage.
        }
      };
      addEventListener("storage", report);
      report();
    },
    ...urlOf(parent, PREFIX),
  };
}

/** @returns {Host} */
export function standaloneHost() {
  return {
    live: false,
    followTheme(react) {
      const query = matchMedia("(prefers-color-scheme: dark)");
      query.addEventListener("change", () => react(query.matches));
      react(query.matches);
    },
    followReload() {},
    followAutoReload() {},
    ...urlOf(window, ""),
  };
}

/**
 * @param {Window} owner
 * @param {string} prefix
 * @returns {Pick<Host, "followUrl" | "writeUrl">}
 */
function urlOf(owner, prefix) {
  const parts = () => owner.location.hash.slice(1).split("&").filter(Boolean);
  /** @param {string} part */
  const isOurs = (part) => part.startsWith(prefix) && part.includes("=");
  return {
    followUrl(react) {
      const report = () => {
        const ours = parts().filter(isOurs);
        react(new URLSearchParams(ours.map((part) => part.slice(prefix.length)).join("&")));
      };
      owner.addEventListener("hashchange", report);
      report();
    },
    writeUrl(fields) {
      const ours = [...fields].map(([key, value]) => `${prefix}${key}=${encodeURIComponent(value)}`);
      const hash = [...parts().filter((part) => !isOurs(part)), ...ours].join("&");
      try {
        owner.history.replaceState(owner.history.state, "", `${owner.location.href.split("#")[0]}#${hash}`);
      } catch {
        // A notebook's sandboxed frame has no URL to keep it in.
      }
    },
  };
}

/** A frame inherits no fonts, and without Roboto the page looks like a guest. */
function borrowFonts() {
  const faces = [...parent.document.styleSheets]
    .filter((sheet) => !sheet.href)
    .flatMap((sheet) => [...sheet.cssRules])
    .filter((rule) => rule.cssText.startsWith("@font-face"));
  const style = document.createElement("style");
  style.textContent = faces.map((rule) => rule.cssText).join("\n");
  document.head.append(style);
}
