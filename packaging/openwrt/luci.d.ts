// What the LuCI page finds in its scope, and what it reads of `mpstackd status --json`.

declare const dom: any, form: any, poll: any, rpc: any, uci: any, ui: any, view: any;
declare function _(text: string): string;
/** The children must be an array, since LuCI takes a bare string for HTML. */
declare function E(tag: string, attributes: object, children?: (Node | string)[]): HTMLElement;

interface Link {
  name: string;
  label?: string;
  state: string;
  reason?: string;
  fix?: string;
  warning?: string;
  rtt_ms?: number;
  down_mbit: number;
  up_mbit: number;
  bytes_sent: number;
  bytes_received: number;
  used_bytes: number;
  cap_bytes?: number;
}

interface Status {
  tunnel?: { server: string; state: string; error?: string };
  paths?: Link[];
  reload?: { problems: string[] };
}
