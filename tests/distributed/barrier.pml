/* The epoch barrier of distributed/barrier.py, and the rule by which graph/parallel.py reuses symmetric memory.

   In each round a rank stores a value in every buffer, signals, perhaps works on, waits, and reads what all have stored.
   A round's values live in the stretches before and after its barrier, so every second round may take the same bytes.
   test_symmetric.py runs it as it is, and with each of these mistakes: EXACT, ONE_SLOT and EARLY. */

#ifdef ONE_SLOT
#define SLOTS 1
#else
#define SLOTS 2
#endif

#ifdef EXACT
#define REACHED(flag) (flag == epoch)
#else
#define REACHED(flag) (flag >= epoch)
#endif

typedef Buffer { byte flags[RANKS]; byte values[SLOTS * RANKS]; bool abort };
Buffer buffers[RANKS];
bool died;

#define VALUE(buffer, rank) buffers[buffer].values[(epoch % SLOTS) * RANKS + rank]
#define EACH_PEER for (peer : 0 .. RANKS - 1)

active [RANKS] proctype rank() {
    byte epoch, peer;
    for (epoch : 1 .. ROUNDS) {
#ifndef EARLY
        EACH_PEER { VALUE(peer, _pid) = epoch }
#endif
        EACH_PEER {
            if
            :: buffers[peer].flags[_pid] = epoch
            :: atomic { !died -> died = true }; goto gone /* in the midst of its signal */
            fi
        }
#ifdef EARLY
        EACH_PEER { VALUE(peer, _pid) = epoch }
#endif
        EACH_PEER {
            if
            :: REACHED(buffers[_pid].flags[peer])
            :: buffers[_pid].abort -> goto gone
            :: died && timeout -> /* the deadline: without a death, a wait that cannot end is a fault */
                EACH_PEER { buffers[peer].abort = true }
                goto gone
            fi
            assert(VALUE(_pid, peer) == epoch) /* having waited for this peer alone */
        }
    }
gone:
    skip
}
