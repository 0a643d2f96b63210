/* The epoch barrier of distributed/barrier.py, and the rule by which graph/parallel.py reuses a window's bytes.

   In each round a rank stores a value in every window, signals, perhaps works on, waits, and reads what all have stored.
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

typedef Window { byte flags[RANKS]; byte values[SLOTS * RANKS]; bool abort };
Window windows[RANKS];
bool died;

#define VALUE(window, rank) windows[window].values[(epoch % SLOTS) * RANKS + rank]
#define EACH_PEER for (peer : 0 .. RANKS - 1)

active [RANKS] proctype rank() {
    byte epoch, peer;
    for (epoch : 1 .. ROUNDS) {
#ifndef EARLY
        EACH_PEER { VALUE(peer, _pid) = epoch }
#endif
        EACH_PEER {
            if
            :: windows[peer].flags[_pid] = epoch
            :: atomic { !died -> died = true }; goto gone /* in the midst of its signal */
            fi
        }
#ifdef EARLY
        EACH_PEER { VALUE(peer, _pid) = epoch }
#endif
        EACH_PEER {
            if
            :: REACHED(windows[_pid].flags[peer])
            :: windows[_pid].abort -> goto gone
            :: died && timeout -> /* the deadline: without a death, a wait that cannot end is a fault */
                EACH_PEER { windows[peer].abort = true }
                goto gone
            fi
            assert(VALUE(_pid, peer) == epoch) /* having waited for this peer alone */
        }
    }
gone:
    skip
}
