#!/usr/bin/env bash
# Runs jobs of three CPU ranks under srun, on a Slurm cluster of one make-believe node. The cluster has namespaces
# of its own, so it is joined to no network and its daemons end with this script. Making those takes root.

# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

usage="usage: $0 [PROGRAM [ARGUMENT...]]
By default it runs a checked MLP step and some tests, and sees that a job without --mpi=pmix is refused."
[[ ${1:-} != -* ]] || die "$usage"

if [[ -z ${WEFT_SLURM_FOLDER:-} ]]; then
    isolated=(unshare --net --uts --pid --mount-proc --kill-child)
    if ! "${isolated[@]}" true; then
        say "Skipped: this user cannot make namespaces here"
        exit 0
    fi
    install_packages iproute2 munge slurmctld slurmd slurm-client
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
    WEFT_SLURM_FOLDER=$folder "${isolated[@]}" tools/scripts/under_slurm.sh "$@"
    exit
fi

folder=$WEFT_SLURM_FOLDER
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm resolves no name while 127.0.0.1 is the only address.

export TMPDIR=$folder SLURM_CONF=$folder/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=weft
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket=$folder/munge.socket
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd.log
TmpFS=$folder
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=localhost Default=YES
END
mkdir "$folder/state" "$folder/spool"
chmod 755 "$folder" # munged wants its socket within everyone's reach.
mungekey --create --keyfile="$folder/munge.key"
munged --socket="$folder/munge.socket" --key-file="$folder/munge.key" --pid-file="$folder/munged.pid" \
    --log-file="$folder/munged.log" --seed-file="$folder/munged.seed"
slurmctld
slurmd
for _ in {1..30}; do
    [[ $(sinfo --noheader --format=%T) != idle ]] || break
    sleep 1
done
[[ $(sinfo --noheader --format=%T) == idle ]] || die "the node did not come up: $(cat "$folder"/*.log)"

export OMPI_MCA_btl_vader_single_copy_mechanism=none OMPI_MCA_mpi_yield_when_idle=1 OPENBLAS_NUM_THREADS=1
run() {
    say "srun -n 3 $*"
    timeout --foreground --verbose --kill-after=10 600 srun -n 3 "$@" </dev/null
}

if (($# > 0)); then
    run --mpi=pmix "$@"
    exit
fi
step=("$build_dir/bin/weft-bench" mlp --device cpu --tokens 255 --width 256 --hidden 128 --rounds 2)
run --mpi=pmix "${step[@]}" | tee "$folder/output"
grep -q "3 ranks on" "$folder/output" || die "the tasks did not form one job"
run --mpi=pmix "$build_dir/bin/weft-tests" --device cpu "A Context*,[trace]"
! run "${step[@]}" 2>/dev/null || die "tasks that MPI had not joined ran alone"
say "All passed"
