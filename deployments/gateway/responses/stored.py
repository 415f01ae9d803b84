"""Put the parts of one Gateway's store together."""

import asyncio

from fastapi import FastAPI
from vllm import envs

from deployments.gateway.config import GatewaySettings
from deployments.gateway.http.reporting.peers import Peers
from deployments.gateway.responses.finder import Finder
from deployments.gateway.responses.handover import Handover, Heir
from deployments.gateway.responses.making import Making
from deployments.gateway.responses.membership import Membership
from deployments.gateway.responses.reading import Reading
from deployments.gateway.responses.store import Store
from deployments.patches import response_store


class StoredResponses:
    """With vLLM's switch off it stays empty, and says so to a Gateway that has it on."""

    def __init__(self, settings: GatewaySettings, peers: Peers) -> None:
        self.is_on: bool = envs.VLLM_ENABLE_RESPONSES_API_STORE
        self.store = store = Store(settings.max_stored_bytes, settings.max_stored_age_s)
        heir, membership = Heir(store, self.is_on), Membership(peers, settings.may_be_several)
        for service in (store, heir, membership):
            peers.endpoint.also_serve(service)
        finder = Finder(store, peers if self.is_on else None)
        self._making = Making(store, finder, membership.wait_until_known, settings)
        self._reading, self._handover = Reading(finder), Handover(store, peers, heir)
        if self.is_on:
            self._following = asyncio.create_task(membership.follow(self._handover.set_leaving))

    def store_for(self, api: FastAPI) -> None:
        """Store what a model's app makes. Call this after `add_intake`."""
        if self.is_on:
            response_store.take_over(api, self._making)

    def serve_from(self, api: FastAPI) -> None:
        reading = self._reading
        response_store.replace_routes(api, reading.retrieve_responses, reading.cancel_responses)

    async def close(self) -> None:
        """Leave the responses to another Gateway, if there is one."""
        if self.is_on:
            try:
                await self._handover.finish()
            finally:
                self._following.cancel()
