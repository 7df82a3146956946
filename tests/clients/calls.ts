// Typed calls through `openapi-fetch`. The test puts `api.d.ts` beside a copy of this file.

import createClient from "openapi-fetch";
import type { paths } from "./api.d.ts";

export async function calls(baseUrl: string, secret: string) {
  const api = createClient<paths>({ baseUrl, headers: { authorization: `Bearer ${secret}` } });
  const ran = await api.POST("/api/run", { body: { argv: ["cat"], input: "hi" } });
  if (ran.error) throw new Error(ran.error.message);
  const job = await api.GET("/api/jobs/{id}", { params: { path: { id: ran.data.id } } });
  const output = await api.GET("/api/jobs/{id}/output", { params: { path: { id: ran.data.id } }, parseAs: "text" });
  const missing = await api.GET("/api/jobs/{id}", { params: { path: { id: "no such" } } });
  // @ts-expect-error: the types know a job's fields.
  const refused = await api.POST("/api/run", { body: { argv: "cat" } });
  return [ran.data.stdout, job.data?.exit?.code, output.data, missing.error?.code, refused.error?.code];
}
