#include "plugin.h"

#include <ball_log.h>
#include <mqbcfg_brokerconfig.h>
#include <mqbcfg_messages.h>

#include <deque>
#include <mutex>
#include <string>
#include <vector>

namespace tenantry {
namespace {

BALL_LOG_SET_NAMESPACE_CATEGORY(k_LOG_CATEGORY)

std::mutex g_brokerMutex;
std::shared_ptr<const tenantry_bmq> g_broker;

// A node's thread may outlive stop(), and must not log once the broker's logger is gone.
std::mutex g_logMutex;
bool g_logIsOpen = false;

void logLine(void *, bool warning, const char *line) noexcept {
    const std::lock_guard<std::mutex> lock(g_logMutex);
    if (g_logIsOpen && warning) {
        BALL_LOG_WARN << line;
    } else if (g_logIsOpen) {
        BALL_LOG_INFO << line;
    }
}

void setLogOpen(bool open) {
    const std::lock_guard<std::mutex> lock(g_logMutex);
    g_logIsOpen = open;
}

void setBroker(std::shared_ptr<const tenantry_bmq> broker) {
    const std::lock_guard<std::mutex> lock(g_brokerMutex);
    g_broker.swap(broker);
}

std::string asText(const mqbcfg::PluginSettingValue &value) {
    switch (value.selectionId()) {
    case mqbcfg::PluginSettingValue::SELECTION_ID_STRING_VAL:
        return value.stringVal();
    case mqbcfg::PluginSettingValue::SELECTION_ID_BOOL_VAL:
        return value.boolVal() ? "true" : "false";
    case mqbcfg::PluginSettingValue::SELECTION_ID_INT_VAL:
        return std::to_string(value.intVal());
    case mqbcfg::PluginSettingValue::SELECTION_ID_LONG_VAL:
        return std::to_string(value.longVal());
    default:
        return "";
    }
}

bool admitsAnonymous() {
    const auto &anonymous = mqbcfg::BrokerConfig::get().authentication().anonymousCredential();
    return anonymous.isNull() || !anonymous->isDisallowValue();
}

bool hasAuthorizer() {
#ifdef TENANTRY_AUTHORIZER
    return mqbcfg::BrokerConfig::get().authorization().authorizer().has_value();
#else
    return false;
#endif
}

class Authenticator final : public mqbplug::Authenticator {
  public:
    bsl::string_view name() const override { return k_AUTHENTICATOR; }
    bsl::string_view mechanism() const override { return "TENANTRY"; }

    int start(bsl::ostream &errorDescription) override {
        std::deque<std::string> values;
        std::vector<tenantry_setting> settings;
        if (const auto *config = mqbplug::AuthenticatorUtil::findAuthenticatorConfig(name())) {
            for (const auto &setting : config->settings()) {
                settings.push_back({setting.key().c_str(), values.emplace_back(asText(setting.value())).c_str()});
            }
        }

        setLogOpen(true);
        tenantry_set_logger(logLine, nullptr);
        Error error;
        tenantry_bmq *broker = tenantry_bmq_open(settings.data(), settings.size(), admitsAnonymous(), error.out());
        if (!broker) {
            setLogOpen(false);
            errorDescription << error;
            return -1;
        }
        setBroker({broker, tenantry_bmq_free});
        for (size_t i = 0; const char *warning = tenantry_bmq_warning(broker, i); ++i) {
            BALL_LOG_WARN << warning;
        }
        if (!hasAuthorizer()) {
            BALL_LOG_WARN << "no authorizer is configured: every client that is admitted may open an admin session";
        }
        return 0;
    }

    void stop() override {
        setBroker(nullptr);
        setLogOpen(false);
    }

    int authenticate(bsl::ostream &errorDescription, bsl::shared_ptr<mqbplug::AuthenticationResult> *result,
                     const mqbplug::AuthenticationData &input, bslma::Allocator *allocator) const override {
        const bsl::vector<char> &login = input.authnPayload();
        Error error;
        tenantry_bmq_session *session = tenantry_bmq_authenticate(
            runningBroker().get(), reinterpret_cast<const uint8_t *>(login.data()), login.size(), error.out());
        if (!session) {
            BALL_LOG_WARN << "refused a login from " << input.clientIpAddress() << ": " << error;
            // The broker sends this text to the client.
            errorDescription << "the login was refused; the broker's log has the reason";
            return -1;
        }
        std::shared_ptr<const tenantry_bmq_session> owned(session, tenantry_bmq_session_free);
        *result = bsl::allocate_shared<Login>(allocator, std::move(owned));
        BALL_LOG_INFO << "admitted " << (*result)->principal() << " from " << input.clientIpAddress() << " for "
                      << *(*result)->lifetimeMs() << " ms";
        return 0;
    }
};

class Factory final : public mqbplug::AuthenticatorPluginFactory {
  public:
    bslma::ManagedPtr<mqbplug::Authenticator> create(bslma::Allocator *allocator) override {
        return bslma::ManagedPtrUtil::allocateManaged<Authenticator>(allocator);
    }
};

} // namespace

std::shared_ptr<const tenantry_bmq> runningBroker() {
    const std::lock_guard<std::mutex> lock(g_brokerMutex);
    return g_broker;
}

mqbplug::PluginInfo::PluginFactorySp authenticatorFactory(bslma::Allocator *allocator) {
    return bsl::allocate_shared<Factory>(allocator);
}

} // namespace tenantry
