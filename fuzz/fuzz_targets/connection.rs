//! A live connection, fed arbitrary packets and faults. Forged packets may garble or end the stream,
//! but never cause a panic, a livelock or a connection that outlives its sockets.
//!
//! Packets are edits of real ones, since a fuzzer cannot guess keys or sequence numbers.

#![no_main]

use std::{cell::RefCell, collections::VecDeque, rc::Rc, time::Duration};

use libfuzzer_sys::{
    arbitrary::{self, Arbitrary},
    fuzz_target,
};
use mpstack_core::{CongestionControl, ConnectionConfig};
use mpstack_sched::SchedulerKind;
use mpstack_sim::{Network, Path, Segment, Side, SimError, Socket, Wire};

#[derive(Arbitrary, Debug)]
struct Script {
    scheduler: u8,
    congestion_control: u8,
    ipv6: bool,
    checksum: bool,
    small_buffers: bool,
    second_server_address: bool,
    steps: Vec<(bool, Step)>,
}

/// Each comes with a flag that picks the socket or the path.
#[derive(Arbitrary, Debug)]
enum Step {
    Wait {
        log_millis: u8,
    },
    Send(u16),
    /// Queues a forgery for the next segment. `Pass` and `Drop` take places in the same queue.
    Tamper {
        keep_original: bool,
        edits: Vec<Edit>,
    },
    Pass,
    Drop,
    Declare(u64),
    Pause(bool),
    Finish,
    Abort,
    InterfaceUp(bool),
    Backup(bool),
    Mtu(u16, bool),
}

#[derive(Arbitrary, Debug)]
enum Edit {
    Seq(i16),
    Ack(i16),
    FarSeq(u32),
    Flags(u8),
    Window(u16),
    Payload(u16),
    AddToOptionByte { option: u8, byte: u8, amount: u8 },
    RemoveOption(u8),
    InsertOption { kind: u8, body: Vec<u8> },
    InsertMptcp(Vec<u8>),
}

/// Whether the segment itself goes on, and the edits that make a forgery of it.
type Fates = Rc<RefCell<VecDeque<(bool, Vec<Edit>)>>>;

fuzz_target!(|script: Script| {
    let mut net = network(&script);
    let fates = Fates::default();
    for path in 0..2 {
        let fates = fates.clone();
        net.set_middlebox(path, move |mut segment: Segment, wire: &mut Wire| {
            let (keep, edits) = fates.borrow_mut().pop_front().unwrap_or((true, Vec::new()));
            let original = keep.then(|| segment.clone());
            if !edits.is_empty() {
                edits.into_iter().for_each(|edit| apply(edit, &mut segment));
                wire.forward(segment);
            }
            original
                .into_iter()
                .for_each(|original| wire.forward(original));
        });
    }
    let (client, server) = net.connect().unwrap();
    for (second, step) in script.steps.into_iter().take(100) {
        take(
            step,
            &mut net,
            if second { server } else { client },
            second.into(),
            &fates,
        );
    }
    run(&mut net, Duration::from_secs(1));
    net.close(client);
    net.close(server);
    // A released connection waits up to an hour for a peer that still answers.
    run(&mut net, Duration::from_secs(4600));
    assert_eq!(Side::BOTH.map(|side| net.connection_count(side)), [0, 0]);
});

fn network(script: &Script) -> Network {
    let (schedulers, controls) = (SchedulerKind::ALL, CongestionControl::ALL);
    let mut config = ConnectionConfig::default()
        .scheduler(schedulers[usize::from(script.scheduler) % schedulers.len()])
        .congestion_control(controls[usize::from(script.congestion_control) % controls.len()])
        .checksum(script.checksum);
    if script.small_buffers {
        config = config.send_buffer(8192).receive_buffer(4096);
    }
    Network::builder()
        .paths([10, 30].map(|rtt| Path::new(10.0, Duration::from_millis(rtt))))
        .ipv6(script.ipv6)
        .second_server_address(script.second_server_address)
        .config(config)
        .build()
}

fn take(step: Step, net: &mut Network, socket: Socket, path: usize, fates: &Fates) {
    match step {
        Step::Wait { log_millis } => run(net, Duration::from_millis(1 << (log_millis % 17))),
        Step::Send(bytes) => net.send(socket, (bytes / 2).into()),
        Step::Tamper {
            keep_original,
            edits,
        } => fates.borrow_mut().push_back((keep_original, edits)),
        Step::Pass => fates.borrow_mut().push_back((true, Vec::new())),
        Step::Drop => fates.borrow_mut().push_back((false, Vec::new())),
        Step::Declare(size) => {
            _ = net
                .stream(socket)
                .map(|mut stream| stream.declare_object(size))
        }
        Step::Pause(paused) => net.pause_reading(socket, paused),
        Step::Finish => net.finish(socket),
        Step::Abort => _ = net.stream(socket).map(|mut stream| stream.abort()),
        Step::InterfaceUp(up) => net.set_interface_up(path, up),
        Step::Backup(backup) => net.set_backup(path, backup),
        Step::Mtu(mtu, icmp) => net.set_path_mtu(path, mtu % 2048, icmp),
    }
}

fn apply(edit: Edit, segment: &mut Segment) {
    let options = &mut segment.options;
    let mut insert = |kind, mut body: Vec<u8>| {
        body.truncate(38);
        options.insert(0, [vec![kind, body.len() as u8 + 2], body].concat());
        while options.iter().map(Vec::len).sum::<usize>() > 40 {
            options.pop();
        }
    };
    match edit {
        Edit::Seq(by) => segment.seq = segment.seq.wrapping_add_signed(by.into()),
        Edit::Ack(by) => segment.ack = segment.ack.wrapping_add_signed(by.into()),
        Edit::FarSeq(by) => segment.seq = segment.seq.wrapping_add(by),
        Edit::Flags(flags) => segment.flags ^= flags,
        Edit::Window(window) => segment.window = window,
        Edit::Payload(length) => segment.payload.resize(usize::from(length) % 4096, 0),
        Edit::InsertOption { kind, body } => insert(kind, body),
        Edit::InsertMptcp(body) => insert(30, body),
        Edit::RemoveOption(option) if usize::from(option % 4) < options.len() => {
            options.remove((option % 4).into());
        }
        Edit::RemoveOption(_) => {}
        Edit::AddToOptionByte {
            option,
            byte,
            amount,
        } => {
            if let Some(option) = options.get_mut(usize::from(option % 5)) {
                let index = usize::from(byte) % option.len();
                option[index] = option[index].wrapping_add(amount);
            }
        }
    }
}

fn run(net: &mut Network, time: Duration) {
    let end = net.now() + time;
    loop {
        match net.run_for(end - net.now()) {
            Ok(()) => return,
            Err(SimError::WrongByte { .. } | SimError::WrongLength { .. }) => {}
            Err(error) => panic!("{error}"),
        }
    }
}
