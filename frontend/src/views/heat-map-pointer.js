/** What a click, a drag and the wheel do to the heat map. */

import { selectionOf } from "../model/selection.js";
import { clamp, within } from "../model/zoom.js";
import { cellText } from "./details.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */
/** @import { Row } from "../types.js" */
/** @import { Columns } from "./heat-map-paint.js" */

const DRAG_PIXELS = 4;

/**
 * @param {HTMLCanvasElement} canvas
 * @param {Store} store
 * @param {Actions} actions
 * @param {object} map
 * @param {() => Columns | null} map.columns
 * @param {(event: MouseEvent) => {row: Row, column: number} | null} map.cellUnder
 */
export function followPointer(canvas, store, actions, map) {
  /** @type {{x: number, start: number, moved: boolean} | null} */
  let drag = null;
  /** @param {number} start */
  const panTo = (start) => {
    const { grid, zoom } = selectionOf(store.state);
    if (grid && zoom) actions.setZoom(within(start, zoom.count, grid.first.length));
  };
  canvas.addEventListener("pointerdown", (event) => {
    drag = { x: event.clientX, start: map.columns()?.zoom.start ?? 0, moved: false };
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    const [cell, columns, { grid }] = [map.cellUnder(event), map.columns(), selectionOf(store.state)];
    canvas.title = cell && grid ? cellText(grid, cell.row, cell.column).join("") : "";
    if (!drag || !event.buttons || !columns) return;
    drag.moved ||= Math.abs(event.clientX - drag.x) > DRAG_PIXELS;
    if (drag.moved) panTo(drag.start - (event.clientX - drag.x) / columns.pitch);
  });
  canvas.addEventListener("pointerup", (event) => {
    const [cell, { grid }] = [map.cellUnder(event), selectionOf(store.state)];
    if (drag?.moved === false && cell) actions.choose({ tensor: cell.row.key, step: grid?.first[cell.column] });
    drag = null;
  });
  /** @param {WheelEvent} event */
  const onwheel = (event) => {
    const [columns, sideways] = [map.columns(), event.deltaX || (event.shiftKey ? event.deltaY : 0)];
    const zooming = event.ctrlKey || event.metaKey;
    if (!columns || !(zooming || event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY))) return;
    event.preventDefault();
    if (zooming) actions.zoomBy(2 ** clamp(event.deltaY / 200, -0.5, 0.5), columns.binAt(event.offsetX)?.[0]);
    else panTo(columns.zoom.start + Math.sign(sideways) * Math.ceil(Math.abs(sideways) / columns.pitch));
  };
  canvas.addEventListener("wheel", onwheel, { passive: false });
}
