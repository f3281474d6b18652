#include "plugin.h"

#include <mqbplug_pluginlibrary.h>

namespace tenantry {
namespace {

class Library final : public mqbplug::PluginLibrary {
    bsl::vector<mqbplug::PluginInfo> d_plugins;

  public:
    explicit Library(bslma::Allocator *allocator) : d_plugins(allocator) {
        d_plugins.emplace_back(mqbplug::PluginType::e_AUTHENTICATOR, k_AUTHENTICATOR)
            .setFactory(authenticatorFactory(allocator))
            .setVersion(tenantry_version())
            .setDescription("Checks a client's Tenantry login");
#ifdef TENANTRY_AUTHORIZER
        d_plugins.emplace_back(mqbplug::PluginType::e_AUTHORIZER, k_AUTHORIZER)
            .setFactory(authorizerFactory(allocator))
            .setVersion(tenantry_version())
            .setDescription("Applies Tenantry's tenant policy");
#endif
    }

    int activate() override { return 0; }
    void deactivate() override {}
    const bsl::vector<mqbplug::PluginInfo> &plugins() const override { return d_plugins; }
};

} // namespace

extern "C" void instantiatePluginLibrary(bslma::ManagedPtr<mqbplug::PluginLibrary> *library,
                                         bslma::Allocator *allocator) {
    library->load(new (*allocator) Library(allocator), allocator);
}

} // namespace tenantry
