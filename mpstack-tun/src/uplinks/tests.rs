use super::*;

/// Links numbered from 2, each with an address and, given a metric, a default route.
fn host(links: &[(&str, Option<u32>)]) -> Snapshot {
    let mut host = Snapshot::default();
    for (index, &(name, metric)) in (2..).zip(links) {
        let addresses = vec![format!("10.{index}.0.2/24").parse().unwrap()];
        let name = name.to_owned();
        host.links.push(Link {
            index,
            name,
            mtu: 1500,
            up: true,
            addresses,
            ..Link::default()
        });
        let route = Route::new(Route::MAIN_TABLE, Family::V4.everything(), Some(index));
        host.routes
            .extend(metric.map(|metric| Route { metric, ..route }));
    }
    host
}

fn select(specs: &[&str], host: &Snapshot) -> Uplinks {
    let specs = specs.iter().map(|spec| spec.parse().unwrap()).collect();
    let mut uplinks = Uplinks::new(AddressPlan::default(), specs);
    uplinks.update(host);
    uplinks
}

fn lanes(uplinks: &Uplinks) -> Vec<(&str, bool)> {
    uplinks
        .lanes()
        .iter()
        .map(|lane| (lane.name.as_str(), lane.backup))
        .collect()
}

fn problems(uplinks: &Uplinks) -> Vec<Option<LinkProblem>> {
    uplinks
        .uplinks()
        .iter()
        .map(|uplink| uplink.problem)
        .collect()
}

#[test]
fn without_specs_default_routes_decide_by_metric() {
    let host = host(&[
        ("lte", Some(700)),
        ("lan", None),
        ("dsl", Some(100)),
        ("mpstack1", Some(1)),
    ]);
    assert_eq!(lanes(&select(&[], &host)), [("dsl", false), ("lte", false)]);
}

#[test]
fn the_first_matching_spec_decides() {
    let host = host(&[("wan1", Some(1)), ("wan2", Some(2)), ("wan3", None)]);
    let uplinks = select(&["wan2,backup", "wan?", "usb0"], &host);
    assert_eq!(lanes(&uplinks), [("wan2", true), ("wan1", false)]);
    let expected = [
        None,
        None,
        Some(LinkProblem::NoRoute),
        Some(LinkProblem::Absent),
    ];
    assert_eq!(problems(&uplinks), expected);
}

#[test]
fn a_named_interface_needs_no_default_route_but_comes_last() {
    let host = host(&[("cable", None), ("wan", Some(1))]);
    assert_eq!(
        lanes(&select(&["cable", "wan"], &host)),
        [("wan", false), ("cable", false)]
    );
}

#[test]
fn only_a_renumbered_uplink_gets_a_new_lane() {
    let mut host = host(&[("wan1", Some(1)), ("wan2", Some(2))]);
    let mut uplinks = select(&[], &host);
    let before = uplinks.lanes().to_vec();
    host.links[0].addresses = vec!["10.7.0.2/24".parse().unwrap()];
    host.links[1]
        .addresses
        .insert(0, "10.8.0.2/24".parse().unwrap());
    uplinks.update(&host);
    assert!(
        before
            .iter()
            .all(|old| old.private != uplinks.lanes()[0].private)
    );
    assert_eq!(uplinks.lanes()[1], before[1]);
}

#[test]
fn a_link_that_returns_gets_its_gateway_back_but_a_deleted_route_stays_deleted() {
    let mut host = host(&[("wan1", Some(1)), ("wan2", Some(2))]);
    let mut uplinks = select(&[], &host).remember_gateways(true);
    host.routes.clear();
    for _ in 0..1000 {
        host.links[0].up = false;
        uplinks.update(&host);
        assert_eq!(
            problems(&uplinks),
            [Some(LinkProblem::Down), Some(LinkProblem::NoRoute)]
        );
        host.links[0].up = true;
        uplinks.update(&host);
        assert_eq!(lanes(&uplinks), [("wan1", false)]);
    }
    assert_eq!(uplinks.interrupted.len(), 1);
}
