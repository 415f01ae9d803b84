from cluster.engine.gang import Arrival, placement_of


def test_each_nodes_ranks_are_consecutive_and_all_meet_at_rank_0():
    places = [("b", 1), ("a", 1), ("b", 0), ("a", 0)]
    arrivals = [Arrival(node, [gpu], f"{node}{gpu}", node, 7000 + gpu) for node, gpu in places]
    seats = {each.replica: placement_of(each.replica, "group", arrivals) for each in arrivals}
    assert {name: placement.rank for name, placement in seats.items()} == {
        "a0": 0,
        "a1": 1,
        "b0": 2,
        "b1": 3,
    }
    options = [placement.options for placement in seats.values()]
    assert {(o["data_parallel_address"], o["data_parallel_rpc_port"]) for o in options} == {
        ("a", 7000)
    }
