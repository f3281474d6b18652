#include "plugin.h"

#include <ball_log.h>
#include <mqbact_actions.h>
#include <mqbplug_authorizer.h>

#include <utility>

namespace tenantry {
namespace {

BALL_LOG_SET_NAMESPACE_CATEGORY(k_LOG_CATEGORY)

/// An action that this release does not know becomes 0, which is refused.
std::pair<uint32_t, const char *> asRequest(const mqbact::Action &action) {
    switch (action.selectionId()) {
    case mqbact::Action::SELECTION_ID_CONNECT_CLIENT:
        return {TENANTRY_BMQ_CLIENT, nullptr};
    case mqbact::Action::SELECTION_ID_CONNECT_PROXY:
    case mqbact::Action::SELECTION_ID_CONNECT_CLUSTER_NODE:
        return {TENANTRY_BMQ_PEER, nullptr};
    case mqbact::Action::SELECTION_ID_CONNECT_ADMIN:
    case mqbact::Action::SELECTION_ID_EXECUTE_ADMIN_COMMAND:
        return {TENANTRY_BMQ_ADMIN, nullptr};
    case mqbact::Action::SELECTION_ID_QUEUE_READ:
        return {TENANTRY_BMQ_READ, action.queueRead().uri().c_str()};
    case mqbact::Action::SELECTION_ID_QUEUE_WRITE:
        return {TENANTRY_BMQ_WRITE, action.queueWrite().uri().c_str()};
    default:
        return {0, nullptr};
    }
}

class Authorizer final : public mqbplug::Authorizer {
  public:
    bsl::string_view name() const override { return k_AUTHORIZER; }

    bool authorize(const mqbact::Action &action, const mqbplug::AuthenticationResult &result) override {
        const auto broker = runningBroker();
        if (!broker) {
            BALL_LOG_WARN << "refused " << action.selectionName() << ": " << k_AUTHENTICATOR
                          << " is not running; list it in authentication.authenticators";
            return false;
        }
        const auto *login = dynamic_cast<const Login *>(&result);
        const auto [request, uri] = asRequest(action);
        Error error;
        if (!tenantry_bmq_authorize(broker.get(), login ? login->session() : nullptr, request, uri, error.out())) {
            BALL_LOG_WARN << "refused " << action.selectionName() << ": " << error;
            return false;
        }
        return true;
    }
};

class Factory final : public mqbplug::AuthorizerPluginFactory {
  public:
    bslma::ManagedPtr<mqbplug::Authorizer> create(bslma::Allocator *allocator) override {
        return bslma::ManagedPtrUtil::allocateManaged<Authorizer>(allocator);
    }
};

} // namespace

mqbplug::PluginInfo::PluginFactorySp authorizerFactory(bslma::Allocator *allocator) {
    return bsl::allocate_shared<Factory>(allocator);
}

} // namespace tenantry
