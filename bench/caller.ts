// A thread that makes small calls until it is told to finish, and then reports their times.

import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { parentPort, workerData as port } from "node:worker_threads";
import WebSocket from "ws";
import { session } from "../tests/support/client.ts";
import { timed } from "./scenario.ts";

const socket = new WebSocket(`ws://127.0.0.1:${port}/api`);
await once(socket, "open");
const { sync } = session(socket);
await sync.watermarks();

let finished = false;
parentPort?.once("message", () => {
  finished = true;
});
parentPort?.postMessage("ready");
const times = [];
do {
  times.push(await timed(() => sync.watermarks()));
  await sleep(5);
} while (!finished);
parentPort?.postMessage(times);
