// The harness. The real host is slow to load, so it has its own module: host.ts.

export * from "./cleanup.ts";
export * from "./client.ts";
export * from "./daemon.ts";
export * from "./needs.ts";
export * from "./process.ts";
export * from "./tree.ts";
