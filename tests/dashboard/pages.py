"""The dashboard as a test sees it, wherever it is shown."""

import urllib.parse

from axe_playwright_python.base import AXE_SCRIPT
from playwright.sync_api import expect

_COUNT_PIXELS = """(canvas, name) => {
  const probe = document.createElement("canvas").getContext("2d");
  probe.fillStyle = getComputedStyle(canvas).getPropertyValue(`--${name}`);
  probe.fillRect(0, 0, 1, 1);
  const [wanted] = new Uint32Array(probe.getImageData(0, 0, 1, 1).data.buffer);
  const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer;
  return new Uint32Array(pixels).filter((pixel) => pixel === wanted).length;
}"""


class Page:
    def __init__(self, tab, frame):
        self.tab, self.frame = tab, frame
        self.headline = frame.locator(".verdict h1")
        self.verdict = frame.locator(".verdict")
        self.cell = frame.locator(".selected-cell")
        self.devices = frame.locator(".panel.devices")
        self.mask = frame.locator(".panel.mask")
        self.trend = frame.locator(".panel.trend")
        self.runs = frame.locator("tr.run")
        self.run_names = frame.locator("tr.run th button")
        self.points = frame.locator(".point")
        self.lines = frame.locator(".labels .name")
        self.canvas = frame.locator(".viewport canvas")

    @classmethod
    def in_tensorboard(cls, tab, server, /, **choice):
        fields = "".join(f"&p.nan.{key}={urllib.parse.quote(str(value), safe='')}" for key, value in choice.items())
        return cls.at(tab, f"{server.url}#nan{fields}")

    @classmethod
    def alone(cls, tab, server, /, **choice):
        """The plugin's frame without TensorBoard's own page around it, which takes seconds to start."""
        tab.goto("about:blank")
        fields = urllib.parse.urlencode(choice, quote_via=urllib.parse.quote)
        tab.goto(f"{server.url}data/plugin_entry.html?name=nan#{fields}")
        return cls(tab, tab.main_frame)

    @classmethod
    def at(cls, tab, url):
        tab.goto("about:blank")
        tab.goto(url)
        return cls(tab, tab.wait_for_selector("iframe").content_frame() if url.startswith("http") else tab.main_frame)

    def press(self, *keys):
        expect(self.frame.locator(".heat-map.ready")).to_be_visible()
        self.frame.locator(".scroller").focus()
        for key in keys:
            self.tab.keyboard.press(key)

    def click(self, name, role="button"):
        self.frame.get_by_role(role, name=name, exact=role == "button").first.click()

    def reload_data(self):
        self.tab.locator("button.reload-button").click()

    def pixels(self, colour, canvas=None):
        """How many of a canvas's pixels have a colour of the theme."""
        return (canvas or self.canvas).evaluate(_COUNT_PIXELS, colour)

    def accessibility_faults(self, part="html"):
        if not self.frame.evaluate("'axe' in window"):
            self.frame.evaluate(AXE_SCRIPT + ";0")
        check = "(part) => axe.run(part, { iframes: false, resultTypes: ['violations'] }).then((all) => all.violations)"
        violations = self.frame.evaluate(check, part)
        return [
            (violation["id"], node["html"][:200])
            for violation in violations
            for node in violation["nodes"]
            if violation["impact"] in ("serious", "critical")
        ]
