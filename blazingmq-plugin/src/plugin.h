// What the authenticator and the authorizer share. Every decision is made behind tenantry.h.

#ifndef TENANTRY_BLAZINGMQ_PLUGIN_H
#define TENANTRY_BLAZINGMQ_PLUGIN_H

#include <mqbplug_authenticator.h>
#include <mqbplug_plugininfo.h>
#include <tenantry.h>

#include <memory>

namespace tenantry {

using namespace BloombergLP;

inline constexpr char k_LOG_CATEGORY[] = "TENANTRY";
inline constexpr char k_AUTHENTICATOR[] = "TenantryAuthenticator";
inline constexpr char k_AUTHORIZER[] = "TenantryAuthorizer";

/// Receives the error of one call, and frees it.
class Error {
    tenantry_error *d_error = nullptr;

  public:
    Error() = default;
    Error(const Error &) = delete;
    Error &operator=(const Error &) = delete;
    ~Error() { tenantry_error_free(d_error); }

    tenantry_error **out() { return &d_error; }

    friend bsl::ostream &operator<<(bsl::ostream &stream, const Error &error) {
        return stream << tenantry_error_message(error.d_error) << " [" << tenantry_error_name(error.d_error) << "]";
    }
};

/// An accepted login. The broker hands it to the authorizer.
class Login final : public mqbplug::AuthenticationResult {
    std::shared_ptr<const tenantry_bmq_session> d_session;
    bsl::optional<bsls::Types::Uint64> d_lifetimeMs;

  public:
    explicit Login(std::shared_ptr<const tenantry_bmq_session> session)
        : d_session(std::move(session)), d_lifetimeMs(tenantry_bmq_session_lifetime_ms(d_session.get())) {}

    bsl::string_view principal() const override { return tenantry_bmq_session_principal(d_session.get()); }
    const bsl::optional<bsls::Types::Uint64> &lifetimeMs() const override { return d_lifetimeMs; }
    const tenantry_bmq_session *session() const { return d_session.get(); }
};

/// The state of the authenticator while it runs, or else null. A call that holds it keeps it alive.
std::shared_ptr<const tenantry_bmq> runningBroker();

mqbplug::PluginInfo::PluginFactorySp authenticatorFactory(bslma::Allocator *allocator);
mqbplug::PluginInfo::PluginFactorySp authorizerFactory(bslma::Allocator *allocator);

} // namespace tenantry

#endif
