"""Ray Serve's routing hook. It runs in the front door, on its event loop."""

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from hotloop.cluster.balancer import balancer_of


class ServeRouter(RequestRouter):
    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        assert pending_request
        pending_request.routing_context.should_backoff = True  # or Ray would ask again without a pause
        name = balancer_of(self.app_name).choose(pending_request.kwargs["ticket"])
        return [[replica for replica in candidate_replicas if replica.replica_id.unique_id == name]]

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        balancer_of(self.app_name).set_replicas({replica.replica_id.unique_id for replica in replicas})

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        super().on_replica_actor_died(replica_id)
        balancer_of(self.app_name).mark_unhealthy(replica_id.unique_id)
