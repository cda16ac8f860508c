# Stands for a training script. It notes the time of each step, and starts no process, so that it can be quick.
exec 3>>"steps.$RDZV_GENERATION.$RANK.$TORCHELASTIC_RESTART_COUNT.$RDZV_HOST.$MASTER_PORT" 4<>clock
step() { echo "$EPOCHREALTIME" >&3; read -r -t 0.05 -u 4; }
trap 'is_stopped=yes' TERM
until [ -e finish ] || [ -n "$is_stopped" ]; do
    if [ -e "fail.$RDZV_HOST" ]; then
        read -r code <"fail.$RDZV_HOST" && rm "fail.$RDZV_HOST" && echo "bad batch on $RDZV_HOST" >&2 && exit "$code"
    fi
    step
done
[ -z "$is_stopped" ] || for _ in 1 2 3 4 5 6; do step; done # It saves, which must not overlap the next generation.
