"""What a server with a stored state promises, and the tests of each promise.

- Everything that the server has acknowledged survives `kill -9`: keys, queues, counters, generations, ranks and
  half-full barriers. `test_everything_is_back_after_a_restart_and_calls_carry_on`, `test_many_kills_of_the_server`
- A retried request takes effect once, also across a restart.
  `test_a_request_that_was_applied_before_a_kill_is_not_applied_again`,
  `test_a_connection_that_was_given_up_changes_nothing_when_it_arrives_after_all`
- The store is linearizable, and no barrier opens early, through restarts and failovers.
  `test_failovers_with_paused_leaders_among_them`, `test_no_guarantee_is_broken`
- After a restart, members get their `ttl` to return, within bounds of 15 and 75 s. A death during the outage is noticed
  that late. `test_a_fresh_lease_is_the_ttl_within_bounds`, `test_no_guarantee_is_broken`
- A restart of the server restarts no worker. `test_a_gloo_job_trains_on_without_restarting_a_worker`
- A server that has lost the lead acknowledges nothing, not even a read. `test_a_paused_leader_acknowledges_nothing`,
  `test_one_member_of_etcd_cannot_vouch_for_a_read`, `test_a_leader_that_is_cut_off_from_etcd_gives_way`
- The loss of etcd's own leader or quorum only delays calls.
  `test_it_outlasts_the_loss_of_etcds_leader_and_of_its_quorum`
- A refusal by etcd, such as of a changed password, only delays the calls of a running server.
  `test_a_refusal_in_mid_run_only_delays_calls`
- The largest values and jobs fit etcd's limits. `test_calls_carry_on_through_a_failover_with_the_largest_value`,
  `test_4000_joins_at_once_are_stored_and_taken_over`
- With a full disk the server acknowledges nothing, and it resumes when there is room.
  `test_a_full_disk_acknowledges_nothing_and_service_resumes_with_room`, `test_a_full_etcd_acknowledges_nothing`
- Heartbeats write nothing, and writes share commits. `test_heartbeats_and_reads_write_nothing`,
  `test_many_writes_share_a_commit`
- The storage holds about twice the live state, plus 8 MiB. `test_the_folder_follows_the_live_state`,
  `test_what_it_writes_is_compacted`
- A newer or damaged state is refused with the reason, and left untouched. `test_a_newer_format_is_refused_by_name`,
  `test_damage_is_refused_by_name`, `test_a_newer_or_damaged_state_is_refused_and_left`
- A server can start from whatever it has stored. `test_a_core_can_be_restored_after_any_step`,
  `test_a_folder_with_replies_for_a_member_that_had_gone_opens_whole`
- A job that cannot be restored does not affect other jobs.
  `test_a_job_that_cannot_be_restored_is_kept_aside_and_the_others_are_served`
- After a bug in the server, nothing more is stored or acknowledged. `test_a_fault_in_the_core_stops_the_server`
- A second server on one folder is refused. `test_a_second_server_on_the_folder_is_refused`
- Later versions can open what this version stores. `test_a_folder_of_this_format_opens_whole`
"""
