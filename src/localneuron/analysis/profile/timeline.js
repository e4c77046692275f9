"use strict";
// Draws at most one rectangle for each pixel of a track, so its speed does not depend on the profile's size.
const byId = (id) => document.getElementById(id);
const { tracks, kinds } = JSON.parse(byId("data").textContent);
const canvas = byId("timeline"), frame = byId("frame"), pen = canvas.getContext("2d");
const ROW = 20, AXIS = 22, TALLEST = 16000;

const rows = [];
tracks.forEach((track, i) => {
  if (track.group !== tracks[i - 1]?.group) rows.push({ heading: track.group });
  rows.push(track);
});
const whole = tracks.reduce((end, t) => Math.max(end, t.starts.at(-1) + t.durations.at(-1)), 1);
let from = 0, to = whole, matches = null, picked = null, dragged = null;

const gutter = () => Math.min(250, canvas.clientWidth / 3);
const scale = () => (canvas.clientWidth - gutter()) / (to - from);
const xOf = (time) => gutter() + (time - from) * scale();
const timeAt = (x) => from + (x - gutter()) / scale();

function duration(ns, digits = 4) {
  const [size, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([size]) => ns >= size) ?? [1, "ns"];
  return `${Number((ns / size).toPrecision(digits))} ${unit}`;
}

function firstEndingAfter(track, time) {
  let low = 0, high = track.starts.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (track.starts[middle] + track.durations[middle] < time) low = middle + 1;
    else high = middle;
  }
  return low;
}

function drawTrack(track, y, colour) {
  const left = gutter(), right = canvas.clientWidth, factor = scale(), fill = colour(track.colour);
  const reached = [0, 0];
  let count = 0, active = 0;
  for (let i = firstEndingAfter(track, from); i < track.starts.length && track.starts[i] <= to; i++) {
    const start = Math.max(track.starts[i], from), end = Math.min(track.starts[i] + track.durations[i], to);
    const lit = Number(!matches || matches[track.kinds[i]]);
    count += lit;
    active += lit * (end - start);
    const x = Math.min(left + (start - from) * factor, right - 1), width = Math.max((end - start) * factor, 1);
    const isPicked = picked?.track === track && picked.index === i;
    if (x + width < reached[lit] + 1 && !isPicked) continue;
    reached[lit] = x + width;
    pen.globalAlpha = lit ? 1 : 0.15;
    pen.fillStyle = isPicked ? colour("ink") : fill;
    pen.fillRect(x, y + 2, width > 3 ? width - 1 : width, ROW - 4);
    const name = kinds[track.kinds[i]][0];
    if (width > 30 && pen.measureText(name).width < width - 6) {
      pen.fillStyle = colour("card");
      pen.fillText(name, x + 3, y + 14);
    }
  }
  pen.globalAlpha = 1;
  return [count, active];
}

function draw() {
  const styles = getComputedStyle(canvas), colour = (name) => styles.getPropertyValue(`--${name}`);
  const height = Math.min(AXIS + ROW * rows.length, TALLEST);
  canvas.style.height = `${height}px`;
  const width = canvas.clientWidth, ratio = Math.min(devicePixelRatio, TALLEST / height);
  [canvas.width, canvas.height] = [width * ratio, height * ratio];
  pen.scale(ratio, ratio);
  pen.font = "11px system-ui, sans-serif";
  const rough = 130 / scale(), power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  for (let time = Math.ceil(from / step) * step; time < to; time += step) {
    pen.fillStyle = colour("line");
    pen.fillRect(xOf(time), 0, 1, height);
    pen.fillStyle = colour("soft");
    pen.fillText(duration(time, 10), xOf(time) + 4, 13);
  }
  let events = 0, busy = 0;
  rows.forEach((row, index) => {
    const y = AXIS + ROW * index, isHeading = "heading" in row;
    pen.fillStyle = colour("well");
    if (isHeading) pen.fillRect(0, y + 1, width, ROW - 2);
    pen.fillStyle = colour(isHeading ? "ink" : "soft");
    pen.fillText(row.heading ?? row.name, isHeading ? 4 : 12, y + 14, (isHeading ? width : gutter()) - 18);
    const [count, active] = isHeading ? [0, 0] : drawTrack(row, y, colour);
    events += count;
    busy += active;
  });
  if (dragged) {
    pen.globalAlpha = 0.15;
    pen.fillStyle = colour("ink");
    pen.fillRect(dragged[0], 0, dragged[1] - dragged[0], height);
  }
  const which = matches ? "matching events" : "events";
  byId("status").textContent =
    `${events.toLocaleString("en")} ${which} in ${duration(to - from)}, which take ${duration(busy)} together`;
}

function show(start, end) {
  const length = Math.min(Math.max(end - start, 10), whole);
  from = Math.min(Math.max(start, 0), whole - length);
  to = from + length;
  draw();
}

function pick(x, y) {
  const track = rows[Math.floor((y - AXIS) / ROW)];
  if (!track?.starts) return;
  const exact = firstEndingAfter(track, timeAt(x));
  const index = track.starts[exact] <= timeAt(x) ? exact : firstEndingAfter(track, timeAt(x - 3));
  if (!(track.starts[index] <= timeAt(x + 3))) return;
  picked = { track, index };
  const [name, ...details] = kinds[track.kinds[index]];
  const timing = [["start", duration(track.starts[index], 10)], ["duration", duration(track.durations[index])]];
  const lines = [...timing, ...details].map(([key, value]) => `${key}: ${value}`);
  byId("details").textContent = [`${name} on ${track.name}, ${track.group}`, ...lines].join("\n");
}

canvas.onpointerdown = (event) => {
  dragged = [event.offsetX, event.offsetX];
  canvas.setPointerCapture(event.pointerId);
};
canvas.onpointermove = (event) => {
  if (!dragged) return;
  dragged[1] = event.offsetX;
  draw();
};
canvas.onpointerup = (event) => {
  const [left, right] = [dragged?.[0] ?? event.offsetX, event.offsetX].sort((a, b) => a - b);
  dragged = null;
  if (right - left > 4) return show(timeAt(left), timeAt(right));
  pick(event.offsetX, event.offsetY);
  draw();
};
canvas.onpointercancel = () => (dragged = null);
canvas.ondblclick = () => show(0, whole);
canvas.onkeydown = (event) => {
  const moves = { w: [1, -1], s: [-2, 2], a: [-1, -1], d: [1, 1] }[event.key.toLowerCase()];
  if (moves) show(from + (moves[0] * (to - from)) / 4, to + (moves[1] * (to - from)) / 4);
};
byId("search").oninput = ({ target: { value } }) => {
  let test = (text) => text.toLowerCase().includes(value.toLowerCase());
  try {
    const pattern = /^\/.+\/$/.test(value) && new RegExp(value.slice(1, -1), "im");
    if (pattern) test = (text) => pattern.test(text);
  } catch {
    // It is still being typed, and is searched for as it stands.
  }
  matches = value ? kinds.map(([name, ...details]) => test([name, ...details.map((d) => d[1])].join("\n"))) : null;
  draw();
};
new ResizeObserver(() => requestAnimationFrame(draw)).observe(frame);
matchMedia("(prefers-color-scheme: dark)").onchange = draw;
draw();
