// The real host's connections, which a test can cut at any packet.

import type WebSocket from "ws";
import { defer } from "./cleanup.ts";
import { openSocket } from "./client.ts";
import type { Daemon } from "./daemon.ts";
import { Host } from "./host.ts";

const ABNORMAL_CLOSURE = 1006;

export class Line {
  readonly host: Host;
  /** Sees each packet of either direction before it is delivered. One that it cuts at is lost. */
  onPacket?: (packet: string | Uint8Array) => void;
  #open?: { socket: WebSocket; closeAtHost(): void };
  #abandoned?: WebSocket;

  constructor(daemon: Daemon) {
    defer(daemon.owner, () => this.#endAbandoned());
    this.host = new Host(daemon.owner, daemon, async () => this.#tap(await openSocket(daemon)));
  }

  /** Both ends see the connection close. */
  cut(): void {
    this.#open?.socket.terminate();
    this.#open?.closeAtHost();
  }

  /** Only the host does. For the daemon it stays open, and answers pings, until the next is abandoned. */
  abandon(): void {
    if (!this.#open) return;
    this.#endAbandoned();
    this.#abandoned = this.#open.socket;
    this.#abandoned.terminate = this.#abandoned.close = () => {};
    this.#open.closeAtHost();
  }

  /** Cuts a pull at the first packet with `word`. By default it has read its entries, and lacks their bytes. */
  cutPull(word = "hasObjects"): Promise<void> {
    return this.#cutAt("pull", word);
  }

  /** Cuts a push that has chosen its end, and has sent no entry. */
  cutPush(): Promise<void> {
    return this.#cutAt("push", "hasObjects");
  }

  async #cutAt(sync: "pull" | "push", word: string): Promise<void> {
    let wasCut = false;
    this.onPacket = (packet) => {
      if (!String(packet).includes(word)) return;
      wasCut = true;
      this.cut();
    };
    await this.host[sync]().catch((error) => wasCut || Promise.reject(error));
    this.onPacket = undefined;
    if (!wasCut) throw new Error(`the ${sync} had no packet with ${word}`);
  }

  #endAbandoned(): void {
    if (this.#abandoned) Object.getPrototypeOf(this.#abandoned).terminate.call(this.#abandoned);
  }

  #tap(socket: WebSocket): WebSocket {
    const [send, emit] = [socket.send.bind(socket), socket.emit.bind(socket)];
    let isOpen = true;
    const passes = (packet: string | Uint8Array) => {
      if (isOpen) this.onPacket?.(packet);
      return isOpen;
    };
    socket.send = (packet: string) => passes(packet) && send(packet);
    socket.emit = (event, ...args) => (event === "message" ? passes(args[0]) : isOpen) && emit(event, ...args);
    const closeAtHost = () => {
      [isOpen, this.#open] = [false, undefined];
      queueMicrotask(() => emit("close", ABNORMAL_CLOSURE, Buffer.alloc(0)));
    };
    this.#open = { socket, closeAtHost };
    return socket;
  }
}
