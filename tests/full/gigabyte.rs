//! Large transfers. The `dev` template has the room for them.

use paddock_tests::Testbed;

#[test]
fn a_gigabyte_goes_both_ways_by_every_kind_of_copy_and_past_a_stalled_reader() {
    let bed = Testbed::standin();
    bed.run("paddock create s --template dev; head -c 1G /dev/urandom >data").ok();
    bed.stalled_channels_cost_little("s", "data");
    bed.every_kind_of_copy_keeps("s", "data");
}
