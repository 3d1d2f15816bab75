/** What the file of `report --html` runs. */

import { Api, savedAnswers } from "./api.js";
import { standaloneHost } from "./host.js";
import { start } from "./start.js";

const answers = JSON.parse(document.getElementById("answers")?.textContent ?? "{}");
start(new Api(savedAnswers(answers)), standaloneHost());
