'use strict';
'require dom';
'require form';
'require poll';
'require rpc';
'require uci';
'require ui';
'require view';

/** @type {() => Promise<Status>} */
const askStatus = rpc.declare({ object: 'mpstackd', method: 'status' });
/** @type {() => Promise<string>} */
const askRefusal = rpc.declare({ object: 'mpstackd', method: 'refusal', expect: { text: '' } });
/** @type {(line: string) => Promise<{joined: boolean, report: string}>} */
const join = rpc.declare({ object: 'mpstackd', method: 'join', params: ['line'] });
/** @type {() => Promise<{interface: string}[]>} */
const askNetworks = rpc.declare({ object: 'network.interface', method: 'dump', expect: { interface: [] } });

// LuCI's E() takes a bare string for HTML, and one in an array for text. So every child here is in an array.

/** @param {number} bytes */
function size(bytes) {
  return bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(2)} GB`;
}

/** @param {Link} link */
function cellsOf(link) {
  const works = link.state === 'up' || link.state === 'backup';
  const remarks = [link.reason, link.fix, link.warning].filter(Boolean).join('; ');
  return [
    link.label ?? link.name,
    remarks ? `${link.state}: ${remarks}` : link.state,
    works && link.rtt_ms ? `${link.rtt_ms.toFixed(0)} ms` : '–',
    `${link.down_mbit.toFixed(1)} / ${link.up_mbit.toFixed(1)} Mbit/s`,
    link.cap_bytes
      ? `${size(link.used_bytes)} / ${size(link.cap_bytes)}`
      : size(link.bytes_sent + link.bytes_received),
  ];
}

/** @param {Status} status */
function renderStatus({ tunnel, paths = [], reload }) {
  if (!tunnel) return [E('p', {}, [_('No client is running.')])];
  const titles = [_('Link'), _('State'), _('Round trip'), _('Down / up'), _('Data')];
  const row = (/** @type {Link} */ link) =>
    E('tr', { class: 'tr' }, cellsOf(link).map((cell, at) => E('td', { class: 'td', 'data-title': titles[at] }, [cell])));
  return [
    E('p', {}, [`${_('Server')} ${tunnel.server}: `, E('strong', {}, [tunnel.state]), tunnel.error ? `, ${tunnel.error}` : '']),
    ...(reload?.problems ?? []).map((problem) => E('p', { class: 'alert-message warning' }, [problem])),
    E('table', { class: 'table' }, [
      E('tr', { class: 'tr table-titles' }, titles.map((title) => E('th', { class: 'th' }, [title]))),
      ...paths.map(row),
    ]),
  ];
}

/** The status, below the reason why the saved settings are not in effect, if they are not. */
async function renderLive() {
  const [status, refusal] = await Promise.all([askStatus(), askRefusal()]);
  return [...(refusal ? [E('p', { class: 'alert-message error' }, [refusal])] : []), ...renderStatus(status)];
}

function renderInvitation() {
  const line = /** @type {HTMLInputElement} */ (
    E('input', { id: 'invitation', type: 'password', class: 'cbi-input-password', autocomplete: 'new-password', placeholder: 'mpstack-invite-v1/…' })
  );
  const submit = async () => {
    const { joined, report } = await join(line.value);
    line.value = '';
    ui.showModal(joined ? _('Joined') : _('Not joined'), [
      E('pre', { style: 'white-space: pre-wrap' }, [report]),
      E('div', { class: 'right' }, [E('button', { class: 'btn', click: () => location.reload() }, [_('Close')])]),
    ]);
  };
  const isNew = !uci.get('mpstackd', 'main', 'server');
  return E('div', { class: 'cbi-section' }, [
    E('h3', {}, [isNew ? _('Join a server') : _('Change the server')]),
    E('p', {}, [_('Paste the line that "mpstackd invite" prints on the server.')]),
    line,
    ' ',
    E('button', { id: 'join', class: 'btn cbi-button-action', click: ui.createHandlerFn(null, submit) }, [_('Join')]),
  ]);
}

/** @param {string[]} networks */
function settingsForm(networks) {
  const map = new form.Map('mpstackd');
  const offerNetworks = (/** @type {{value(name: string): void}} */ option) => networks.forEach((name) => option.value(name));

  const main = map.section(form.NamedSection, 'main', 'client', _('Settings'));
  main.option(form.Flag, 'enabled', _('Bond')).rmempty = false;
  offerNetworks(main.option(form.MultiValue, 'transparent', _('Networks to bond')));
  main.option(form.Flag, 'transparent_host', _("Bond the router's own traffic"));
  const whenDown = main.option(form.ListValue, 'when_down', _('While the server is down'));
  whenDown.value('block', _('Stay offline'));
  whenDown.value('direct', _('Use the links directly'));
  main.option(form.DynamicList, 'bypass', _('Destinations to leave out'), _('A domain, a range such as 198.51.100.0/24, or port:25'));
  main.option(form.DynamicList, 'bypass_source', _('Devices to leave out'), _('An IP or MAC address'));
  main.option(form.DynamicList, 'priority', _('Priorities'), _('Such as 192.168.1.20=high'));
  main.option(form.DynamicList, 'open_nat', _('Game consoles'), _('Addresses whose UDP ports anybody may reach')).datatype = 'ipmask';
  main.option(form.DynamicList, 'publish', _('Published ports'), _("Such as 8100=192.168.1.5:22, within the server's ports"));

  const links = map.section(form.TableSection, 'path', _('Links'), _('Every network with a default route is used. Add one here to limit it.'));
  links.anonymous = true;
  links.addremove = true;
  offerNetworks(links.option(form.ListValue, 'interface', _('Network')));
  links.option(form.Flag, 'enabled', _('Use')).default = '1';
  links.option(form.Flag, 'backup', _('Backup'));
  links.option(form.Flag, 'overflow', _('Overflow'));
  links.option(form.Flag, 'metered', _('Metered'));
  const cap = links.option(form.Value, 'cap', _('Monthly cap'));
  cap.placeholder = '20GB';
  cap.validate = (/** @type {string} */ _section, /** @type {string} */ value) =>
    /^(\d+(\.\d+)? ?[MGT]i?B)?$/i.test(value) || _('Expecting a size such as 20GB');
  links.option(form.Value, 'reset_day', _('Reset day')).datatype = 'range(1,31)';
  return map;
}

// @ts-expect-error LuCI runs this file as the body of a function.
return view.extend({
  load: () => Promise.all([renderLive(), askNetworks(), uci.load('mpstackd')]),

  /** @param {[HTMLElement[], {interface: string}[]]} loaded */
  async render([status, networks]) {
    const live = E('div', { id: 'bond', class: 'cbi-section' }, status);
    poll.add(async () => dom.content(live, await renderLive()), 2);
    const names = networks.map((network) => network.interface).filter((name) => name !== 'loopback');
    return E('div', {}, [E('h2', {}, [_('Bonding')]), live, renderInvitation(), await settingsForm(names).render()]);
  },
});
