// The published rows that have both the disk and the peer, as bars. Each row has its own scale.

import { PUBLISHED } from "./page.ts";
import { figure, HEADINGS, type Result } from "./report.ts";
import { COLUMNS, type Column, median } from "./scenario.ts";

const COLOURS: Record<Column, string> = { disk: "#999999", fuse: "#0072b2", shim: "#56b4e9", peer: "#e69f00" };
const [WIDTH, LABELS, LONGEST_BAR, BAR, GAP, LEGEND] = [900, 330, 480, 12, 10, 40];

const escaped = (text: string) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

const isShown = ({ name, samples }: Result) => PUBLISHED.includes(name) && samples.disk && samples.peer;

function bar(column: Column, x: number, y: number, length: number, label: string): string {
  return (
    `<rect x="${x}" y="${y}" width="${length.toFixed(1)}" height="${BAR - 2}" fill="${COLOURS[column]}"/>` +
    `<text x="${(x + length + 5).toFixed(1)}" y="${y + BAR - 3}" font-size="10">${label}</text>`
  );
}

export function chart(results: Result[]): string {
  const shapes = COLUMNS.map((column, i) => bar(column, LABELS + i * 80, 14, 20, HEADINGS[column]));
  shapes.push(`<text x="${LABELS - 10}" y="23" text-anchor="end">Shorter is better</text>`);
  let y = LEGEND;
  for (const { title, unit = "ms", samples } of results.filter(isShown)) {
    const bars = COLUMNS.flatMap((column) => (samples[column] ? [{ column, value: median(samples[column]) }] : []));
    const longest = Math.max(...bars.map(({ value }) => value));
    shapes.push(
      `<text x="${LABELS - 10}" y="${y + (bars.length * BAR) / 2 + 3}" text-anchor="end">${escaped(title)}</text>`,
    );
    for (const { column, value } of bars) {
      shapes.push(bar(column, LABELS, y, Math.max(1, (value / longest) * LONGEST_BAR), `${figure(value)} ${unit}`));
      y += BAR;
    }
    y += GAP;
  }
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${y}" font-family="sans-serif" font-size="12">`,
    `<title>Benchmark results</title><rect width="${WIDTH}" height="${y}" fill="white"/>`,
    ...shapes,
    "</svg>\n",
  ].join("\n");
}
