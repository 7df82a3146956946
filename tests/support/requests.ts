// Requests to the HTTP API, whole or stalled.

import { once } from "node:events";
import { createConnection } from "node:net";
import { defer, type Owner } from "./cleanup.ts";
import type { Daemon } from "./daemon.ts";
import { within } from "./process.ts";

/** `line` is a method and a path below `/api`. */
export function send(daemon: Daemon, line: string, body?: RequestInit["body"], headers = {}): Promise<Response> {
  const [method, path] = line.split(" ");
  return daemon.fetch(`/api${path}`, { method, body, headers });
}

/** The status, and the code and message of an error, on one line. */
export async function outcome(...request: Parameters<typeof send>): Promise<string> {
  const answer = await send(...request);
  const text = await answer.text();
  if (answer.status < 400) return String(answer.status);
  const { code, message } = JSON.parse(text);
  return `${answer.status} ${code}: ${message}`;
}

/** Sends a request's head and `start`. Nothing is read until `listen` is called. */
export async function begin(
  owner: Owner,
  daemon: Daemon,
  line: string,
  headers: string[],
  start: string | Buffer = "",
) {
  const socket = createConnection(daemon.port, "127.0.0.1").on("error", () => {});
  defer(owner, () => socket.destroy());
  await within("a connection", once(socket, "connect"));
  socket.write([`${line.replace(" ", " /api")} HTTP/1.1`, "Host: localhost", ...headers, "", ""].join("\r\n"));
  socket.write(start);
  const heard: Buffer[] = [];
  const request = {
    socket,
    listen() {
      socket.on("data", (data: Buffer) => heard.push(data));
      return request;
    },
    bytes: () => Buffer.concat(heard),
    text: () => request.bytes().toString("latin1"),
  };
  return request;
}
