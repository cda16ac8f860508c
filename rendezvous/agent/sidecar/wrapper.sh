#!/bin/sh
# Usage: run COMMAND [ARGUMENT...]
#
# Runs COMMAND in each generation of the job that `rdzv sidecar` has joined for this pod, and exits with the job's
# outcome. The sidecar writes this file. It needs a POSIX shell with mv, rm, sleep, tail and tee.
#
#   control/order    from the sidecar:  LAUNCH start | LAUNCH hold | LAUNCH stop | LAUNCH kill | CODE exit
#   control/lease    from the sidecar:  LAUNCH SERIAL SECONDS|inf, after which the command is paused
#   control/report   to the sidecar:    LAUNCH busy|idle CODE|- staying|leaving PID|-
#   control/bell     a FIFO of events for the main loop. If it has a reader, the sidecar knows that this script lives.
#   control/lifeline a FIFO that the sidecar holds open during a launch, so that its death is known at once.

# Every variable here starts with rdzv_, so that none overwrites one of the command's.

say() { printf 'rdzv: %s\n' "$*" >&2; }
die() { say "$*"; exit 2; }
post_event() { echo "$*" 1<>"$rdzv_control/bell"; }
# An init such as dumb-init signals this script's whole process group. Only the main loop acts on that.
ignore_group_signals() { trap '' INT TERM USR1 USR2; }
in_background() { (ignore_group_signals && exec 9>&- && "$@") >/dev/null 2>&1 & }

# A child that such a signal hits before it can ignore it is started again.
in_foreground() {
    until (ignore_group_signals && "$@"); do
        case $? in 130 | 138 | 140 | 143) ;; *) return 1 ;; esac
    done
}

write_report() {
    umask 022 # the sidecar may be another user
    echo "$rdzv_launch $rdzv_state $rdzv_code $rdzv_intent ${rdzv_pid:--}" >"$rdzv_control/report.new" &&
        mv -f "$rdzv_control/report.new" "$rdzv_control/report"
}

report() {
    in_foreground write_report ||
        die "cannot write in $rdzv_control: the volume must be writable, with room to spare"
}

# The end of the command's stderr is kept, since it shows whether the command only lost a peer. The pipe closes when
# the last of the command's processes has gone.
run_command() {
    ignore_group_signals
    {
        (
            trap - TERM USR1 USR2
            # shellcheck source=/dev/null
            . "$RDZV_DIR/env"
            exec ${rdzv_setsid:+"$rdzv_setsid"} "$@"
        ) 2>&1 >&3 3>&- &
        post_event "$rdzv_launch started $!"
        wait "$!" 2>/dev/null
        post_event "$rdzv_launch exited $?"
    } | tee /dev/fd/4 4>&1 >&2 | (umask 022 && tail -c 32768 >"$rdzv_control/stderr")
    post_event "$rdzv_launch drained"
}

start() {
    rdzv_state=busy rdzv_pid='' rdzv_sent='' rdzv_lease='' rdzv_lapsed='' rdzv_held=''
    in_foreground rm -f "$rdzv_control/stderr" "$TORCHELASTIC_ERROR_FILE"
    report
    (exec 3>&1 9>&- && run_command "$@") &
    in_background watch_lifeline
}

# It is opened to write as well for a moment, or the opening would wait for a sidecar that has died already.
watch_lifeline() {
    # shellcheck disable=SC2094
    exec 7<>"$rdzv_control/lifeline" 8<"$rdzv_control/lifeline" 7>&-
    read -r rdzv_line <&8
    post_event "$rdzv_launch orphaned"
}

time_lease() {
    sleep "$rdzv_seconds" &
    trap 'kill -KILL "$!"' HUP
    wait "$!" && post_event "$rdzv_launch lapsed $rdzv_lease"
}

cancel_timer() {
    [ -z "${rdzv_timer-}" ] || kill -HUP "$rdzv_timer" 2>/dev/null
    rdzv_timer=''
}

# Stops the command and all that it has started, and prints their pids. A launcher's workers have sessions of their own.
hold_family() {
    rdzv_found=" $rdzv_pid " rdzv_before=''
    kill -STOP "-$rdzv_pid" || kill -STOP "$rdzv_pid"
    while [ "$rdzv_found" != "$rdzv_before" ]; do
        rdzv_before=$rdzv_found
        for rdzv_file in /proc/[0-9]*/stat; do
            read -r rdzv_stat <"$rdzv_file" || continue
            # shellcheck disable=SC2086 # It is a list: the state, the parent, the group and the session.
            set -- "${rdzv_stat%% *}" ${rdzv_stat##*) }
            case $rdzv_found in
            *" $1 "*) ;;
            *" ${3-x} "* | *" ${5-x} "*) kill -STOP "$1" && rdzv_found="$rdzv_found$1 " ;;
            esac
        done
    done
    echo "$rdzv_found"
}

signal_held() {
    # shellcheck disable=SC2086 # It is a list.
    [ -z "${rdzv_held-}" ] || kill "-$1" "-$rdzv_pid" $rdzv_held 2>/dev/null
}

# Once the lease has run out, another pod may have this one's ranks.
apply_lease() {
    [ "$rdzv_state" = busy ] || return 0
    if read -r rdzv_subject rdzv_serial rdzv_seconds <"$rdzv_control/lease" &&
        [ "$rdzv_subject" = "$rdzv_launch" ] && [ "$rdzv_serial" != "$rdzv_lease" ]; then
        rdzv_lease=$rdzv_serial rdzv_lapsed=''
        cancel_timer
        case $rdzv_seconds in
        inf) ;;
        0.000) rdzv_lapsed=yes ;;
        *) in_background time_lease && rdzv_timer=$! ;;
        esac
    fi 2>/dev/null
    if [ -z "$rdzv_lapsed" ]; then
        signal_held CONT
        rdzv_held=''
    elif [ -z "$rdzv_held" ] && [ -n "$rdzv_pid" ]; then
        rdzv_held=$(ignore_group_signals && hold_family 2>/dev/null)
    fi
    if [ "$rdzv_lapsed" = "for good" ] && [ -n "$rdzv_held" ] && [ "$rdzv_sent" != KILL ]; then
        say "killing the command: its sidecar has gone, so another pod may get its ranks"
        signal_group KILL
    fi
}

# The next five functions read /proc. Without it, the command counts as a program that has started no other.

is_alive() {
    read -r rdzv_stat <"/proc/$1/stat" && case ${rdzv_stat##*) } in Z*) return 1 ;; esac
    kill -0 "$1"
}

is_shell() {
    for rdzv_shell in sh ash bash dash ksh zsh; do
        # shellcheck disable=SC3013 # dash, bash and BusyBox all have -ef.
        if [ "/proc/$1/exe" -ef "/bin/$rdzv_shell" ] || [ "/proc/$1/exe" -ef "/usr/bin/$rdzv_shell" ]; then return; fi
    done
    return 1
}

# Usage: has_handler PID SIGNAL_NUMBER
has_handler() {
    while read -r rdzv_field rdzv_mask; do
        [ "$rdzv_field" != SigCgt: ] || return $((!(0x${rdzv_mask#"${rdzv_mask%????}"} >> ($2 - 1) & 1)))
    done <"/proc/$1/status"
    return 1
}

# Usage: is_program PID PARENT
# Whether a child is a program of its own: its parent only waits for it, or it has a handler for TERM. A fork, or
# a child of multiprocessing, is always a helper.
is_program() (
    read -r rdzv_stat <"/proc/$1/stat"
    read -r rdzv_line <"/proc/$1/cmdline"
    read -r rdzv_wait <"/proc/$2/wchan"
    case $rdzv_line in *"from multiprocessing."*) exit 1 ;; esac
    # shellcheck disable=SC2086 # It is a list.
    set -- "$1" ${rdzv_stat##*) }
    [ $((${8-64} & 64)) = 0 ] && { [ "$rdzv_wait" = do_wait ] || has_handler "$1" 15; }
)

# Usage: through_shells PID [wrappers]
# Prints a pid, and if it is a shell, those of the commands that it is running. With a second argument, also those of
# the programs that any other process is running.
through_shells() (
    echo "$1"
    is_shell "$1" || [ $# = 2 ] || exit 0
    rdzv_parent=$1
    shift
    for rdzv_file in /proc/[0-9]*/stat; do
        read -r rdzv_stat <"$rdzv_file" || continue
        rdzv_fields=${rdzv_stat##*) ? }
        [ "${rdzv_fields%% *}" = "$rdzv_parent" ] || continue
        if is_shell "$rdzv_parent" || is_program "${rdzv_stat%% *}" "$rdzv_parent"; then
            through_shells "${rdzv_stat%% *}" "$@"
        fi
    done
)

# Usage: deliver SIGNAL_NUMBER PID...
# A script's trap may pass the signal on too. A program that is stopped meanwhile gets it only once.
deliver() {
    rdzv_signal=$1 rdzv_has_trap='' rdzv_paused=''
    shift
    for rdzv_each; do
        has_handler "$rdzv_each" "$rdzv_signal" || continue
        if is_shell "$rdzv_each"; then
            rdzv_has_trap=yes
        elif [ -n "$rdzv_has_trap" ]; then
            kill -STOP "$rdzv_each" && rdzv_paused="$rdzv_paused $rdzv_each"
        fi
    done
    [ -z "$rdzv_paused" ] || sleep 0.1
    kill "-$rdzv_signal" "$@"
    # shellcheck disable=SC2086 # It is a list.
    [ -z "$rdzv_paused" ] || [ -n "$rdzv_held" ] || { sleep 0.5; kill -CONT $rdzv_paused; }
}

# TERM is for the command, and for the commands of its scripts. What those have started, such as a data loader, must
# stay usable while they save their state. A filter such as tee ends with its input.
terminate() {
    rdzv_has_filter=''
    set --
    for rdzv_each in $(through_shells "$rdzv_pid" wrappers); do
        if [ -p "/proc/$rdzv_each/fd/0" ] && ! has_handler "$rdzv_each" 15; then
            rdzv_has_filter=yes
        else
            set -- "$@" "$rdzv_each"
        fi
    done
    deliver 15 "$@"
    for rdzv_each; do
        while is_alive "$rdzv_each"; do sleep 0.1; done
    done
    [ -z "$rdzv_has_filter" ] || sleep 1
    post_event "$rdzv_launch terminated"
}

# USR1 and USR2 would kill a script, or a command of its, that does not expect them.
forward() {
    rdzv_signal=$1
    set --
    for rdzv_each in $(through_shells "$rdzv_pid"); do
        if has_handler "$rdzv_each" "$rdzv_signal" || ! is_shell "$rdzv_pid"; then set -- "$@" "$rdzv_each"; fi
    done
    [ $# = 0 ] || deliver "$rdzv_signal" "$@"
}

is_running() { [ "$rdzv_state $rdzv_code" = "busy -" ] && [ -n "$rdzv_pid" ]; }

stop() {
    if is_running && [ -z "$rdzv_sent$rdzv_held" ]; then
        rdzv_sent=programs
        in_background terminate
    fi
}

# Each signal goes once to the command's process group, or without setsid to the command alone.
signal_group() {
    if [ "$rdzv_state" = busy ] && [ -n "$rdzv_pid" ] && [ "$rdzv_sent" != "$1" ] && [ "$rdzv_sent" != KILL ]; then
        rdzv_sent=$1
        [ "$1" != KILL ] || signal_held KILL
        kill "-$1" "-$rdzv_pid" 2>/dev/null || { [ "$rdzv_code" = - ] && kill "-$1" "$rdzv_pid" 2>/dev/null; }
    fi
}

finish() {
    signal_group KILL
    cancel_timer
    rdzv_state=idle
    report
}

apply_order() {
    read -r rdzv_subject rdzv_order <"$rdzv_control/order" || return
    if [ "$rdzv_order" = exit ]; then
        signal_group KILL
        cancel_timer
        [ "$rdzv_subject" = 0 ] || say "exiting with code $rdzv_subject: the sidecar's log says why"
        exit "$rdzv_subject"
    elif [ "$rdzv_subject" != "$rdzv_launch" ] && [ "$rdzv_state" = idle ]; then
        rdzv_launch=$rdzv_subject rdzv_code=-
        if [ "$rdzv_order" = start ]; then start "$@"; else report; fi
    elif [ "$rdzv_order" = stop ]; then
        stop
    elif [ "$rdzv_order" = kill ]; then
        signal_group KILL
        # A daemon that left the process group may hold the pipe for ever.
        if [ "$rdzv_state" = busy ] && [ "$rdzv_code" != - ]; then finish; fi
    fi
}

# The sidecar orders the command's TERM once the server knows that this pod is leaving. Otherwise its peers would
# report a failure. If the sidecar is gone, the timer sends it. During a planned stop, the order is to hold it.
begin_leaving() {
    rdzv_intent=leaving
    report
    in_background post_stop_timeout
}

post_stop_timeout() { sleep 3 && post_event "$rdzv_launch stop_timeout"; }

handle_event() {
    read -r rdzv_subject rdzv_event rdzv_number <&9 && [ "$rdzv_subject $rdzv_state" = "$rdzv_launch busy" ] || return
    case $rdzv_event in
    started) rdzv_pid=$rdzv_number && report ;;
    exited) rdzv_code=$rdzv_number && report && [ "$rdzv_sent" != programs ] && signal_group TERM ;;
    terminated) signal_group TERM ;;
    drained) finish ;;
    lapsed) [ "$rdzv_number" != "$rdzv_lease" ] || rdzv_lapsed=${rdzv_lapsed:-yes} rdzv_timer='' ;;
    orphaned) [ "${rdzv_seconds-inf}" = inf ] || rdzv_lapsed="for good" ;;
    stop_timeout) [ "$rdzv_order" = hold ] || stop ;;
    esac
}

[ "${1-}" != -- ] || shift
[ $# -gt 0 ] || die "give the command to run: $0 COMMAND [ARGUMENT...]"
for rdzv_program in mv rm sleep tail tee; do
    command -v "$rdzv_program" >/dev/null || die "this image needs the program $rdzv_program"
done
rdzv_setsid=$(command -v setsid)
case $0 in
/*) RDZV_DIR=${0%/*} ;;
*/*) RDZV_DIR=$PWD/${0%/*} ;;
*) RDZV_DIR=$PWD ;;
esac
rdzv_control=$RDZV_DIR/control
[ -p "$rdzv_control/bell" ] || die "$RDZV_DIR is not the volume of an rdzv sidecar"
export RDZV_DIR TORCHELASTIC_ERROR_FILE="$rdzv_control/error.json"

# In a container that was restarted, the last launch is lost. It must not run again, with ranks that are out of date.
rdzv_launch=- rdzv_state=idle rdzv_code=- rdzv_intent=staying rdzv_stopped=''
[ ! -f "$rdzv_control/report" ] || read -r rdzv_launch rdzv_event <"$rdzv_control/report"
trap 'rdzv_stopped=143; post_event' TERM
trap 'rdzv_stopped=130; post_event' INT
trap '! is_running || in_background forward 10' USR1
trap '! is_running || in_background forward 12' USR2
report
exec 9<>"$rdzv_control/bell"

while :; do
    if [ -n "$rdzv_stopped" ]; then
        [ "$rdzv_intent" = leaving ] || begin_leaving
        [ "$rdzv_state" = busy ] || exit "$rdzv_stopped"
    fi
    apply_lease
    apply_order "$@"
    [ "$rdzv_intent $rdzv_state" = "leaving idle" ] || handle_event
done
